"""Find the files that make up an image, and check that they are complete."""
