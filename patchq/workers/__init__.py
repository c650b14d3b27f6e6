"""Processes and shared memory. Nothing here knows what a patch is."""
