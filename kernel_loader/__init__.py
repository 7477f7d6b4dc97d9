"""The fastest correct PyTorch kernel for the hardware at hand."""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

_here = _os.path.dirname(_os.path.abspath(__file__))
if not _os.path.isdir(_os.path.join(_here, "extensions")):  # an sdist, or no symlinks
    __path__.append(_os.path.dirname(_here))

_importlib.import_module(f"{__name__}.extensions.runtime.fork")  # registers its hook
_importlib.import_module(f"{__name__}._stored")  # lets pickles find names that have moved

# Exports are lazy, because setup.py imports this package where there is no torch.
_EXPORTS = {
    "Extension": "extensions.core.bases.extension",
    "HubExtension": "extensions.core.bases.hub",
    "KernelLoader": "_dispatch.loader",
    "NoKernelError": "extensions.core.refusal",
    "Op": "extensions.core.op",
    "QuantizedWeight": "extensions.shared.blocks.weight",
    "SeqLenInfo": "extensions.ops.attention.seq_len_info",
    "_CppExtension": "extensions.core.bases.cpp",
    "_CudaExtension": "extensions.core.bases.cuda",
    "_Extension": "extensions.core.bases.extension",
    "_TritonExtension": "extensions.core.bases.triton",
    "describe": "_patching.describe",
    "override_sdpa": "_sdpa",
    "patch": "_patching.patch",
    "quantize": "_patching.quantizing.quantize",
    "record_calls": "_dispatch.recording",
    "register_operators": "_dispatch.operators",
    "scaled_dot_product_attention": "_sdpa",
    "unpatch": "_patching.patch",
}

__all__ = [
    "Extension",
    "HubExtension",
    "KernelLoader",
    "NoKernelError",
    "Op",
    "QuantizedWeight",
    "SeqLenInfo",
    "_CppExtension",
    "_CudaExtension",
    "_Extension",
    "_TritonExtension",
    "describe",
    "override_sdpa",
    "patch",
    "quantize",
    "record_calls",
    "register_operators",
    "scaled_dot_product_attention",
    "unpatch",
]

if _TYPE_CHECKING:
    from kernel_loader._dispatch.loader import KernelLoader
    from kernel_loader._dispatch.operators import register_operators
    from kernel_loader._dispatch.recording import record_calls
    from kernel_loader._patching.describe import describe
    from kernel_loader._patching.patch import patch, unpatch
    from kernel_loader._patching.quantizing.quantize import quantize
    from kernel_loader._sdpa import override_sdpa, scaled_dot_product_attention
    from kernel_loader.extensions.core.bases.cpp import _CppExtension
    from kernel_loader.extensions.core.bases.cuda import _CudaExtension
    from kernel_loader.extensions.core.bases.extension import Extension, _Extension
    from kernel_loader.extensions.core.bases.hub import HubExtension
    from kernel_loader.extensions.core.bases.triton import _TritonExtension
    from kernel_loader.extensions.core.op import Op
    from kernel_loader.extensions.core.refusal import NoKernelError
    from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
    from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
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
