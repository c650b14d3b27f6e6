"""Keeps the trainer's state and a patch's apart while users' code runs. It knows nothing of TorchIO."""
