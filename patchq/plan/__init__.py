"""Plan which rank serves which patches, and in which order. This package works on integers, with no I/O or TorchIO."""
