"""Kernels for the models of Hugging Face transformers."""

from kernel_loader.integrations.transformers._attention import register

__all__ = ["register"]
