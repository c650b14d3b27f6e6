"""Predict whole volumes with a network that takes patches: volumes -> windows -> slabs -> the scan's own grid."""
