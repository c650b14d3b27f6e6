"""TIFF, PNG, BMP and JPEG."""
