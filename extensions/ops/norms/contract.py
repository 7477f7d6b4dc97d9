"""The norms' formulas, checks, outputs and gradients. Features: those of `row_features`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import Finite
from kernel_loader.extensions.core.autocast import Casts, promote
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.core.rows import (
    check_alike,
    check_rows,
    output_like,
    row_features,
    widened,
)
from kernel_loader.extensions.ops.norms import ADD_RMS_NORM, LAYER_NORM, RMS_NORM

_VECTOR = 4  # elements


@LAYER_NORM.reference
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: Finite = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dimension."""
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, weight, bias)
    shape = x.shape[-1:]
    # torch's CPU gradient cancels when the mean is large, and sums half types in their own dtype.
    careful = x.is_cpu and torch.is_grad_enabled()
    is_fused = _has_dtype(weight, x) and _has_dtype(bias, x) and x.device.type != "xla"
    if is_fused and not careful:
        return torch.layer_norm(x, shape, weight, bias, eps)
    wide = widened(x)  # XLA has no kernel that sums in float32, and fuses these casts
    if careful:
        wide = wide - wide.detach().mean(-1, keepdim=True)
    return F.layer_norm(wide, shape, _like(wide, weight), _like(wide, bias), eps).to(x.dtype)


@RMS_NORM.reference
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: Finite = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last dimension.

    In every norm, the parameters may have another float dtype than `x`.
    """
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, weight)
    if _has_dtype(weight, x):  # fused or not, torch sums in float32
        return _torch_rms_norm(x, weight, eps)
    wide = widened(x)
    return _torch_rms_norm(wide, _like(wide, weight), eps).to(x.dtype)


@ADD_RMS_NORM.reference
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: Finite = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual, weight, eps), x + residual)`."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def _torch_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Where its GPU kernel cannot load whole vectors, one infinity makes a whole row NaN."""
    if x.is_cuda:
        if x.shape[-1] % _VECTOR or x.dtype == torch.float64:
            wide = widened(x)
            normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
            return (normed if weight is None else normed * weight).to(x.dtype)
        if not is_compiling():
            x, weight = _on_a_vector(x), None if weight is None else _on_a_vector(weight)
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


def _on_a_vector(x: Tensor) -> Tensor:
    return x.clone() if x.storage_offset() % _VECTOR else x


def _has_dtype(parameter: Tensor | None, x: Tensor) -> bool:
    return parameter is None or parameter.dtype == x.dtype


def _like(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.to(x.dtype)


@ADD_RMS_NORM.autocast
def _casts(x: Tensor, residual: Tensor) -> Casts:
    return promote(x=x, residual=residual)


@LAYER_NORM.check
@RMS_NORM.check
@ADD_RMS_NORM.check
def _check(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Facts:
    if residual is not None:
        check_alike("residual", residual, "x", x)
    length = check_rows("x", x)[-1]
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != (length,):
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}; it must be ({length},), "
                "the last dimension of x"
            )
    if eps < 0:
        raise ValueError(f"eps is {eps}; it must not be negative")
    return Facts(row_features(x, weight=weight, bias=bias))


LAYER_NORM.outputs("out")(output_like)
RMS_NORM.outputs("out")(output_like)


@ADD_RMS_NORM.outputs("out", "sum")
def _out_and_sum(x: Tensor) -> tuple[Tensor, Tensor]:
    return output_like(x), output_like(x)


@LAYER_NORM.outputs("grad_x", "grad_weight", "grad_bias", of="backward")
def _layer_norm_gradients(
    grad_out: Tensor, x: Tensor, wants_weight: bool, wants_bias: bool, **inputs: Any
) -> tuple[Tensor | None, ...]:
    return output_like(x), _row_sums(x, wants_weight), _row_sums(x, wants_bias)


@RMS_NORM.outputs("grad_x", "grad_weight", of="backward")
def _rms_norm_gradients(
    grad_out: Tensor, x: Tensor, wants_weight: bool, **inputs: Any
) -> tuple[Tensor | None, ...]:
    return output_like(x), _row_sums(x, wants_weight)


@ADD_RMS_NORM.outputs("grad_x", "grad_weight", of="backward")
def _sum_gradients(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    wants_weight: bool,
) -> tuple[Tensor | None, ...]:
    return output_like(x), _row_sums(x, wants_weight)


@ADD_RMS_NORM.gradient
def _from_the_sum_alone(
    kernels: Any,
    grad_out: Tensor,
    grad_sum: Tensor | None,
    sum: Tensor,
    weight: Tensor | None,
    eps: float,
    wants_weight: bool,
) -> dict[str, Tensor]:
    if torch.is_grad_enabled():  # the formula's gradient can be differentiated again
        given = (sum,) if weight is None else (sum, weight)
        pull_back = torch.func.vjp(functools.partial(rms_norm, eps=eps), *given)[1]
        grads: Any = (*pull_back(grad_out), None)
        grad_x, grad_weight = grads[:2]
        grad_x = grad_x if grad_sum is None else grad_x + grad_sum
    else:
        grad_x, grad_weight = kernels.backward(grad_out, grad_sum, sum, weight, eps, wants_weight)
    return {"x": grad_x, "residual": grad_x, "weight": grad_weight}


def _row_sums(x: Tensor, wanted: bool) -> Tensor | None:
    """A parameter's gradient is summed in float32, which autograd then casts."""
    return x.new_empty(x.shape[-1], dtype=torch.float32) if wanted else None
