"""Kernels for the models of Hugging Face transformers."""

# ruff: noqa: E402
from typing import TYPE_CHECKING, Any

from kernel_loader.integrations.transformers.probing import check_version, needed_for

check_version()  # first, since an old release would fail some import with a worse message

from kernel_loader._patching.describe import describe
from kernel_loader._patching.patch import patch, unpatch
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader.integrations.transformers.parts import register
from kernel_loader.integrations.transformers.quantized import install as _install_quantized

if TYPE_CHECKING:
    from kernel_loader.integrations.transformers.gguf.load import from_gguf

__all__ = ["describe", "from_gguf", "patch", "quantize", "register", "unpatch"]

_install_quantized()


def __getattr__(name: str) -> Any:
    if name != "from_gguf":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needed_for("from_gguf"):
        from kernel_loader.integrations.transformers.gguf.load import from_gguf
    return from_gguf
