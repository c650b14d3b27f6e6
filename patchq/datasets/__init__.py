"""Folders, tables, and the index of a dataset."""
