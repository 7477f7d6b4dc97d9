"""Kernels for the models of other libraries. Each submodule needs its library installed."""
