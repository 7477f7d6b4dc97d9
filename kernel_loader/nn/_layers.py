"""Subclasses that replace only `forward`, and hold no state of their own.

Each reads its parameters once, as torch's does: a parametrization runs at every read.
TorchScript leaves out the block under `not is_scripting()`, but it must be able to parse it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from kernel_loader._dispatch.ops import call_if, kernel
from kernel_loader.nn._fit import (
    HALF_DTYPES,
    NARROW_DTYPES,
    fits_linear,
    fits_norm,
    is_plain,
    layer_check,
)
from kernel_loader.nn._torch_serves import torch_serves

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
# At first, torch's rms_norm took its default eps from a half input's dtype, promoted the result
# to the weight's dtype, and kept the input's strides.
_EARLY_RMS_NORM = torch.__version__ < "2.8"


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` through the `linear` op."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not is_scripting():
            if torch_serves("linear", input):
                return F.linear(input, weight, bias)
            out: Tensor | None = call_if("linear", _fits_linear, None, input, weight, bias)
            if out is not None:
                return out
        return F.linear(input, weight, bias)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` through the `layer_norm` op."""

    def forward(self, input: Tensor) -> Tensor:
        shape, weight, bias, eps = self.normalized_shape, self.weight, self.bias, self.eps
        if not is_scripting():
            if torch_serves("layer_norm", input):
                return F.layer_norm(input, shape, weight, bias, eps)
            out: Tensor | None = call_if(
                "layer_norm", _layer_norm_of_rows, shape, input, weight, bias, eps
            )
            if out is not None:
                return out
            if _fits_layer_norm(shape, input, weight, bias, eps):
                return _flattened("layer_norm", input, shape, (weight, bias), eps)
        return F.layer_norm(input, shape, weight, bias, eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` through the `rms_norm` op."""

    def forward(self, x: Tensor) -> Tensor:
        shape, weight, given = self.normalized_shape, self.weight, self.eps
        if not is_scripting():
            if torch_serves("rms_norm", x) and (weight is None or weight.dtype is x.dtype):
                return F.rms_norm(x, shape, weight, given)
            setting, eps = (shape, given is None), _default_eps(x) if given is None else given
            out: Tensor | None = call_if("rms_norm", _rms_norm_of_rows, setting, x, weight, eps)
            if out is not None:
                return out
            if _fits_rms_norm(setting, x, weight, eps):
                return _flattened("rms_norm", x, shape, (weight,), eps)
        return F.rms_norm(x, shape, weight, given)


class _ShapeError(ValueError, RuntimeError):
    """Ops raise the one for a wrong shape, and torch's layers the other."""


def _default_eps(x: Tensor) -> float:
    return _FLOAT64_EPS if is_plain(x) and x.dtype is torch.float64 else _FLOAT32_EPS


@layer_check
def _fits_linear(_: None, x: Any, weight: Any, bias: Any) -> bool:
    return fits_linear(x, weight, bias)


@layer_check
def _fits_layer_norm(shape: Any, x: Any, weight: Any, bias: Any, eps: Any) -> bool:
    fits = fits_norm(x, shape, weight, bias, eps) and _layer_norm_takes_dtypes(x, weight, bias)
    return fits and _ends_in(x, shape)


@layer_check
def _fits_rms_norm(setting: tuple[Any, bool], x: Any, weight: Any, eps: Any) -> bool:
    shape, default_eps = setting
    fits = fits_norm(x, shape, weight, None, eps) and _rms_norm_agrees(x, weight, default_eps)
    return fits and _ends_in(x, shape)


def _layer_norm_of_rows(shape: Any, *args: Any) -> bool:
    return _fits_layer_norm(shape, *args) and len(shape) == 1


def _rms_norm_of_rows(setting: tuple[Any, bool], *args: Any) -> bool:
    return _fits_rms_norm(setting, *args) and len(setting[0]) == 1


def _layer_norm_takes_dtypes(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """The one mix that torch allows is float32 parameters for a half input on a CPU."""
    if weight is None:
        return bias is None or bias.dtype is x.dtype
    dtype = weight.dtype
    if bias is not None and bias.dtype is not dtype:
        return False
    return dtype is x.dtype or (dtype is torch.float32 and x.dtype in HALF_DTYPES and x.is_cpu)


def _rms_norm_agrees(x: Tensor, weight: Tensor | None, default_eps: bool) -> bool:
    """Whether torch's result has the op's dtype, layout and default eps."""
    mixed = weight is not None and weight.dtype is not x.dtype
    if _EARLY_RMS_NORM:
        return not mixed and x.is_contiguous() and not (default_eps and x.dtype in HALF_DTYPES)
    if x.dim() > 3 and x.stride(-1) != 1:  # torch keeps a channels-last layout
        return False
    return weight is None or not mixed or weight.dtype in NARROW_DTYPES


def _ends_in(x: Tensor, shape: tuple[int, ...]) -> bool:
    if x.shape[-len(shape) :] != shape:
        raise _ShapeError(f"the input has shape {tuple(x.shape)}; it must end in {shape}")
    return True


def _flattened(
    op: str, x: Tensor, shape: tuple[int, ...], parameters: tuple[Tensor | None, ...], eps: float
) -> Tensor:
    """A norm over several dimensions."""
    flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
    out: Tensor = kernel(op)(x.flatten(-len(shape)), *flat, eps)
    return out.view(x.shape)
