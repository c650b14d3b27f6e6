"""From a schedule to the caller: passes, the buffer, batches."""
