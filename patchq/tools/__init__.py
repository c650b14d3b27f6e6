"""The tools that users run beside training: checking the data, filling the cache, and plotting."""
