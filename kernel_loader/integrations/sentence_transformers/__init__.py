"""Kernels for the models of sentence-transformers."""
