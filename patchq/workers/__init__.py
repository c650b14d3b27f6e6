"""Run visits in the background, in order."""
