"""The arithmetic of the fast forms, on plain arrays."""
