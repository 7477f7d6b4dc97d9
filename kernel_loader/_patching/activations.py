"""Activation layers: which function each computes, and running it on its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module
from transformers import activations

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.norms import is_in_row_order
from kernel_loader._patching.products import (
    GELU,
    RELU,
    SILU,
    TANH_GELU,
    has_own_hooks,
    stock_class,
)
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, layer_check

Forward = Callable[..., Any]

_BY_NAME = {
    "SiLUActivation": SILU,
    "GELUActivation": GELU,
    "GELUTanh": TANH_GELU,
    "NewGELUActivation": TANH_GELU,
    "FastGELUActivation": TANH_GELU,
}
_SPELLED_OUT = ("NewGELUActivation", "FastGELUActivation")  # in many operators
_CODES: dict[type, int] = {
    torch.nn.ReLU: RELU,
    torch.nn.SiLU: SILU,
    torch.nn.GELU: GELU,
    **{getattr(activations, n): code for n, code in _BY_NAME.items() if hasattr(activations, n)},
}
_APPROXIMATE = {GELU: "none", TANH_GELU: "tanh"}
# For each activation that a gated op computes: that op, and its further arguments.
GATING: dict[int | None, tuple[str, ...]] = {
    SILU: ("silu_and_mul",),
    **{code: ("gelu_and_mul", approximate) for code, approximate in _APPROXIMATE.items()},
}
_QUICK_GELU, _QUICK_FACTOR = getattr(activations, "QuickGELUActivation", None), 1.702


def activation_of(layer: Any) -> int | None:
    """Which function it is, if a kernel may compute that in place of calling it."""
    code = _function_of(layer)
    return None if code is None or has_own_hooks(layer) else code


def activation_forward(stock: type[Module]) -> tuple[Forward, str] | None:
    fits = _fits_anywhere if stock.__name__ in _SPELLED_OUT else _fits

    def gelu(self: Any, x: Tensor) -> Any:
        code = None if is_compiling() or not fits(x) else _function_of(self)
        if code not in _APPROXIMATE:
            return stock.forward(self, x)
        if not x.is_cpu:
            return F.gelu(x, approximate=_APPROXIMATE[code])
        return kernel("gelu_and_mul")(x, x.new_ones(x.shape[-1]).expand_as(x), _APPROXIMATE[code])

    def quick_gelu(self: Any, x: Tensor) -> Any:
        # In half precision the factor would be rounded.
        if is_compiling() or not _fits(x) or x.dtype is not torch.float32:
            return stock.forward(self, x)
        factor = x.new_full(x.shape[-1:], 1 / _QUICK_FACTOR).expand_as(x)
        return kernel("silu_and_mul")(x * _QUICK_FACTOR, factor)

    if stock is _QUICK_GELU:
        return quick_gelu, "silu_and_mul"
    return (gelu, "gelu_and_mul") if _CODES.get(stock) in _APPROXIMATE else None


def _function_of(layer: Any) -> int | None:
    kind = stock_class(type(layer))
    code = _CODES.get(kind)
    if kind is torch.nn.GELU:
        return {"none": GELU, "tanh": TANH_GELU}.get(layer.approximate)
    return code if code not in _APPROXIMATE or _computes(layer, _APPROXIMATE[code]) else None


@layer_check
def _fits(x: Any) -> bool:
    if not (is_plain(x) and x.is_cpu and x.dtype in NARROW_DTYPES):
        return False
    return x.dim() > 0 and is_in_row_order(x)


@layer_check
def _fits_anywhere(x: Any) -> bool:
    """An accelerator has torch's fused GELU. Autocast there may widen the formula's result."""
    if not is_plain(x) or x.is_cpu:
        return _fits(x)
    return x.dtype in NARROW_DTYPES and autocast_dtype(x.device.type) is None


def _computes(gelu: Module, approximate: str) -> bool:
    """Some GELU layers keep their function in `act`, where it can be replaced."""
    if is_compiling():  # which cannot look into a partial
        return True
    act = vars(gelu).get("act")
    if isinstance(act, functools.partial):
        return act.func is F.gelu and act.keywords == {"approximate": approximate}
    if act is F.gelu:
        return approximate == "none"
    return act is None or getattr(act, "__self__", None) is gelu  # its own formula, in Python
