"""Preprocessed volumes on disk: keys, the format, the folder."""
