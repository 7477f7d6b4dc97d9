"""Encoders that skip their padding, where nothing can read those positions."""
