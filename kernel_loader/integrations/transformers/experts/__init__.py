"""Layers of experts on our dispatch, products and combine."""
