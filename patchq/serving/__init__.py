"""From a queue's arguments and its schedule to the batches that the trainer receives."""
