"""Layers that only transformers has."""
