"""Kernels for the models of Hugging Face transformers."""

# ruff: noqa: E402
from kernel_loader.integrations.transformers.probing import check_version

check_version()  # first, since an old release would fail some import with a worse message

from kernel_loader._patching.describe import describe
from kernel_loader._patching.patch import patch, unpatch
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader.integrations.transformers.gguf.load import from_gguf
from kernel_loader.integrations.transformers.parts import register
from kernel_loader.integrations.transformers.quantized import install as _install_quantized

__all__ = ["describe", "from_gguf", "patch", "quantize", "register", "unpatch"]

_install_quantized()
