"""Kernels for the models of Hugging Face transformers."""

from kernel_loader._patching.describe import describe
from kernel_loader._patching.patch import patch, unpatch
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader.integrations.transformers.attention.function import register
from kernel_loader.integrations.transformers.gguf.load import from_gguf
from kernel_loader.integrations.transformers.probing import check_version

check_version()

__all__ = ["describe", "from_gguf", "patch", "quantize", "register", "unpatch"]
