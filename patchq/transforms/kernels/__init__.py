"""The arithmetic of the fast transforms, on plain arrays."""
