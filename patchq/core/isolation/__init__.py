"""Keep the trainer's state apart from a patch's while users' code runs. This package knows nothing of TorchIO."""
