"""The passes over a queue: which epoch each one serves, and how it resumes."""
