"""From a volume to its patches."""
