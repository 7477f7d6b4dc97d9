"""The fastest correct PyTorch kernel for the hardware at hand."""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

_here = _os.path.dirname(_os.path.abspath(__file__))
if not _os.path.isdir(_os.path.join(_here, "extensions")):  # an sdist, or no symlinks
    __path__.append(_os.path.dirname(_here))

# Exports are lazy, because setup.py imports this package where there is no torch.
_EXPORTS = {
    "Extension": "extensions.base_extension",
    "KernelLoader": "_loader",
    "NoKernelError": "extensions.refusal",
    "SeqLenInfo": "extensions.flash_attention.seq_len_info",
    "_CppExtension": "extensions.cpp_extension",
    "_CudaExtension": "extensions.cuda_extension",
    "_Extension": "extensions.base_extension",
    "_TritonExtension": "extensions.triton_extension",
    "override_sdpa": "_sdpa",
    "scaled_dot_product_attention": "_sdpa",
}

__all__ = [
    "Extension",
    "KernelLoader",
    "NoKernelError",
    "SeqLenInfo",
    "_CppExtension",
    "_CudaExtension",
    "_Extension",
    "_TritonExtension",
    "override_sdpa",
    "scaled_dot_product_attention",
]

if _TYPE_CHECKING:
    from kernel_loader._loader import KernelLoader
    from kernel_loader._sdpa import override_sdpa, scaled_dot_product_attention
    from kernel_loader.extensions.base_extension import Extension, _Extension
    from kernel_loader.extensions.cpp_extension import _CppExtension
    from kernel_loader.extensions.cuda_extension import _CudaExtension
    from kernel_loader.extensions.flash_attention.seq_len_info import SeqLenInfo
    from kernel_loader.extensions.refusal import NoKernelError
    from kernel_loader.extensions.triton_extension import _TritonExtension
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("kernel-loader")
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
