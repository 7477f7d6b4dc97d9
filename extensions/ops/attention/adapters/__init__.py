"""Attention through other libraries' kernels."""
