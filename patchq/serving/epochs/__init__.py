"""The passes over a queue: which epoch each one serves, how it resumes, and what frameworks do to it."""
