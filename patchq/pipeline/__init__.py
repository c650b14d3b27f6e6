"""From a schedule to the caller: feed, shuffle buffer, batcher, device, delivery."""
