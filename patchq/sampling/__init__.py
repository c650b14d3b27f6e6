"""Where patches lie."""
