"""Batches that have a fixed number of rows from each of several queues."""
