"""The signature and checks of `moe_combine`."""

import torch
from torch import Tensor

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensors,
    dtype_name,
    size_class,
)
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract

_NAMES = ("rows", "positions", "weights")


def bind(rows: Tensor, positions: Tensor, weights: Tensor) -> Bound:
    device, index, features = check_tensors(_NAMES, rows, positions, weights)
    check_dtype("rows", rows, FLOAT_DTYPES)
    check_dtype("positions", positions, INDEX_DTYPES)
    # Routers often work in another precision than the experts, and do under autocast.
    check_dtype("weights", weights, (rows.dtype, torch.float32, torch.bfloat16, torch.float16))
    if rows.dim() != 2:
        raise ValueError(f"rows has shape {tuple(rows.shape)}; it must be (rows, width)")
    if positions.dim() != 2:
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}; it must be (tokens, choices)"
        )
    if weights.shape != positions.shape:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}; it must be {tuple(positions.shape)}, "
            "as positions"
        )
    call = Call(device, index, dtype_name(rows), tuple(features), size=size_class(rows.numel()))
    return call, (rows, positions, weights), {}


CONTRACT = Contract("moe_combine", bind)
