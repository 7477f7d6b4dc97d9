"""Continuous batching on our paged attention."""
