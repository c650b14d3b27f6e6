"""Read folders and tables of subjects, and index a dataset's subjects."""
