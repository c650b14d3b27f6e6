"""DICOM folders and files."""
