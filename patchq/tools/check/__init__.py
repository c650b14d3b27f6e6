"""`check`, which finds all of a dataset's problems before training."""
