"""A product with a quantized weight: its formula in plain torch, and the check of its operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import check_dtype
from kernel_loader.extensions.core.rows import check_rows, widened
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight

Weight = Tensor | QuantizedWeight


def floats_or_blocks(name: str, value: object) -> Weight:
    """For an op's argument that may be either."""
    if isinstance(value, QuantizedWeight):
        return value._bare()
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor or a QuantizedWeight, not {type(value).__name__}")
    return value


def unpacked_product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    values = weight.dequantize()
    if x.dtype == torch.float16:  # which cannot hold every weight
        return F.linear(widened(x), values, None if bias is None else widened(bias)).to(x.dtype)
    return F.linear(x, values.to(x.dtype), bias)


def check_blocks(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> None:
    shape, (_, outputs, inputs, device) = check_rows("x", x), weight._plan_key
    if shape[-1] != inputs:
        raise ValueError(
            f"x has shape {tuple(shape)}; its last size must be {inputs}, "
            f"because weight has shape {(outputs, inputs)}"
        )
    if device != x.device:
        raise ValueError(f"weight is on {device}, but x is on {x.device}")
    if bias is not None:
        check_dtype("bias", bias, (x.dtype,))
        if bias.shape != (outputs,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({outputs},)")
