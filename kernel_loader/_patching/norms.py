"""Foreign norms on our ops. Each function returns None for a call that it would not treat alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader import nn
from kernel_loader._dispatch.ops import call_if, kernel
from kernel_loader._patching.products import MARK, Norm, stock_class
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.nn._fit import (
    NARROW_DTYPES,
    is_plain,
    is_plain_beside,
    is_usual_eps,
    layer_check,
)
from kernel_loader.nn._torch_serves import is_too_small_to_train, torch_serves

# The `forward` of each norm that keeps its settings as torch's do, and whether it is centered.
TORCH_NORMS = {
    kind.forward: issubclass(kind, torch.nn.LayerNorm)
    for kind in (torch.nn.LayerNorm, torch.nn.RMSNorm, nn.LayerNorm, nn.RMSNorm)
}


class NormFormula(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight) + bias, with SiLU(gate) before or after."""

    eps: float
    centered: bool
    offset: int
    gates_first: bool | None
    widens: bool  # else autocast on an accelerator decides the stock result's dtype
    keeps_layout: bool  # whether the stock result lies in memory as x does


def normed(formula: NormFormula, x: Any, weight: Any, bias: Any) -> Any:
    eps, centered, offset, _, widens, keeps_layout = formula
    if not widens and _is_autocast_off_cpu(x):
        return None
    if centered:
        if not keeps_layout and torch_serves("layer_norm", x):
            return None
        weight = weight + offset if offset else weight
        return call_if("layer_norm", _fits_centered, None, x, weight, bias, eps)
    out = None if offset else call_if("rms_norm", _fits_rows, None, x, weight, eps)
    if out is not None or not _fits(x, weight, eps):
        return out
    weight = weight.float() + offset if offset else weight
    if is_in_row_order(x):
        return kernel("rms_norm")(x, weight, eps)
    if keeps_layout and x.dim() > 2 and is_in_row_order(by_token := x.transpose(-3, -2)):
        return kernel("rms_norm")(by_token, weight, eps).transpose(-3, -2)
    return None


def gated_normed(formula: NormFormula, x: Any, gate: Any, weight: Any) -> Any:
    eps = formula.eps
    if not all(_fits_rows(None, each, weight, eps) for each in (x, gate)):
        return None
    if x.shape != gate.shape or (not formula.widens and _is_autocast_off_cpu(x)):
        return None
    if formula.gates_first:
        return kernel("rms_norm")(kernel("silu_and_mul")(gate, x), weight, eps)
    return kernel("silu_and_mul")(gate, kernel("rms_norm")(x, weight, eps))


def summed_and_normed(norm: Norm | None, x: Any, residual: Any) -> Any:
    """The norm of the sum, and the sum."""
    if norm is None or norm.centered or is_too_small_to_train(x, residual):
        return None
    if torch_serves("add_rms_norm", x):
        return None
    return call_if("add_rms_norm", _fits_sum, None, x, residual, norm.weight, norm.eps)


def torch_norm(layer: Any, x: Any) -> Norm | None:
    """What a patched norm of torch's does to x, hooks aside."""
    centered, state = TORCH_NORMS.get(stock_class(type(layer)).forward), layer.__dict__
    if centered is None or MARK not in state or type(x) is not Tensor:
        return None
    parameters, eps = state["_parameters"], layer.eps
    weight = parameters.get("weight", False)
    bias = parameters.get("bias", False) if centered else None
    if weight is False or bias is False:  # such as a parametrized one
        return None
    if not is_usual_eps(eps) or layer.normalized_shape != x.shape[-1:] or not x.dim():
        return None
    return Norm(weight, bias, eps, centered)


def is_in_row_order(x: Tensor) -> bool:
    """Contiguous, or a slice of what is."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all(strides[i] >= strides[i + 1] > 0 for i in range(len(strides) - 1))


def _is_autocast_off_cpu(x: Tensor) -> bool:
    return not x.is_cpu and autocast_dtype(x.device.type) is not None


@layer_check
def _fits(x: Any, weight: Any, eps: Any) -> bool:
    if not (is_plain(x) and x.dtype in NARROW_DTYPES and x.dim() > 0 and is_usual_eps(eps)):
        return False
    # Norms disagree on the result's dtype when the two differ.
    return weight is None or bool(
        is_plain_beside(weight, x) and weight.dtype is x.dtype and weight.shape == x.shape[-1:]
    )


def _fits_rows(_: None, x: Any, weight: Any, eps: Any) -> bool:
    return _fits(x, weight, eps) and is_in_row_order(x)


def _fits_centered(_: None, x: Any, weight: Any, bias: Any, eps: Any) -> bool:
    return _fits_rows(None, x, weight, eps) and _fits(x, bias, eps)


def _fits_sum(_: None, x: Any, residual: Any, weight: Any, eps: Any) -> bool:
    if not (_fits_rows(None, x, weight, eps) and _fits_rows(None, residual, weight, eps)):
        return False
    is_alike = x.shape == residual.shape and x.dtype is residual.dtype
    return bool(is_alike and x.device == residual.device)
