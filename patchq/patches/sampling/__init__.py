"""Choose where patches lie in a volume."""
