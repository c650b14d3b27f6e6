"""The user's data: its files, TorchIO's subjects that name them, and the datasets that list the subjects."""
