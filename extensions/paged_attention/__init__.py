"""Causal attention over a key-value cache that is kept in blocks."""
