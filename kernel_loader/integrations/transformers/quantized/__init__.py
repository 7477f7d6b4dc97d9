"""Saving and loading quantized models."""
