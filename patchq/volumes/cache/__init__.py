"""The cache of preprocessed volumes: its keys, its file format and its folder."""
