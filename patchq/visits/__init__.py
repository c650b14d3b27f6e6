"""Load one visit's volume, and make its patches."""
