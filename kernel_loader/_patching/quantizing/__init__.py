"""Putting a model's weights in blocks."""
