"""Find, verify and read the files of an image. This folder knows nothing of subjects."""
