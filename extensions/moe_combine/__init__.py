"""Summing the experts' rows back into their tokens."""
