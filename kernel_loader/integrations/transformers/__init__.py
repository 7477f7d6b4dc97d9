"""Kernels for the models of Hugging Face transformers."""

from kernel_loader.integrations.transformers._attention import register
from kernel_loader.integrations.transformers._patch import patch, unpatch

__all__ = ["patch", "register", "unpatch"]
