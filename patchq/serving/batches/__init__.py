"""The stages that turn a schedule into batches: the feed, the shuffle buffer, the batcher and the device."""
