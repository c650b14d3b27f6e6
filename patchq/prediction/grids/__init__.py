"""The way from a transformed volume back to its scan's own grid."""
