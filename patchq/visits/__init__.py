"""From one visit to its volume, and on to its patches."""
