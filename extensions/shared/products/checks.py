"""The checks of a product's operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, check_dtype
from kernel_loader.extensions.core.bases import triton_kernels
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.shared.products.host import product_size, shape_traits
from kernel_loader.extensions.shared.products.methods import grouped_method, is_wide, method_for

_ROWS_TO_UNPACK = 256


def check_projection(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The operands of `x @ weight.T + bias`. `name` is that of x."""
    check_dtype(name, x, FLOAT_DTYPES)
    check_dtype("weight", weight, (x.dtype,))
    shape = weight.shape
    if len(shape) != 2:
        raise ValueError(f"weight has shape {tuple(shape)}; it must be (outputs, inputs)")
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; its last size must be {shape[1]}, "
            f"because weight has shape {tuple(shape)}"
        )
    if bias is not None:
        check_dtype("bias", bias, (x.dtype,))
        if bias.shape != (shape[0],):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({shape[0]},)")


def product_facts(x: Tensor, weight: Tensor) -> Facts:
    if is_compiling():
        return Facts(size=None)
    rows, (outputs, inputs) = x.numel() // (x.shape[-1] or 1), weight.shape
    traits = shape_traits(rows, outputs, inputs, is_transposed=weight.stride(1) != 1)
    return Facts(size=product_size(rows, weight.numel()), limits={"shapes": traits})


def block_limits(x: Tensor) -> dict[str, Any]:
    """What decides whether a quantized weight is worth unpacking for a CPU's matrix units."""
    is_plain = x.is_cpu and x.dtype == torch.bfloat16 and not is_traced()
    is_tall = is_plain and x.numel() >= _ROWS_TO_UNPACK * x.shape[-1]
    return {"shapes": ("very_many_rows",)} if is_tall else {}


def kernel_limits(x: Tensor, weights: Sequence[Any]) -> dict[str, Any]:
    """What selects the code of our Triton kernels, so that the first-use check tries that code."""
    if not _may_run_triton(x):
        return {}
    floats = [weight for weight in weights if isinstance(weight, Tensor)]
    wide = is_wide([weight.shape[0] for weight in weights])
    return {"methods": method_for(x, floats), "inputs": int(x.shape[-1]), "wide": wide}


def grouped_limits(x: Tensor, experts: int, activation: str | None) -> dict[str, Any]:
    """As `kernel_limits`, for a stack of weights."""
    if not _may_run_triton(x):
        return {}
    return {"methods": grouped_method(x, experts), "inputs": x.shape[1], "steps": activation or ""}


def _may_run_triton(x: Tensor) -> bool:
    """On sizes that are known now."""
    return not is_traced() and (not x.is_cpu or triton_kernels.is_interpreted())
