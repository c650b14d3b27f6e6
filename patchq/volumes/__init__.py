"""From a subject to its transformed volume: reading, judging and caching."""
