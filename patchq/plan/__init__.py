"""Who serves what, and when: integer work, with no I/O and no TorchIO."""
