"""Which files make up an image, and whether they are whole."""
