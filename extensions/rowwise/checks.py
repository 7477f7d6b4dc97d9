"""Checks that the contracts of these ops share.

Each op may have the features of `check_tensors`, and `empty` (its input has no element).
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.arguments import FLOAT_DTYPES, check_dtype, dtype_name, size_class
from kernel_loader.extensions.autocast import autocast_dtype
from kernel_loader.extensions.call import Call

_NARROW_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_input(name: str, x: Tensor) -> torch.Size:
    """A float tensor with a last dimension; returns its shape."""
    shape = x.shape
    if x.dtype not in FLOAT_DTYPES:
        check_dtype(name, x, FLOAT_DTYPES)
    if not shape:
        raise ValueError(f"{name} has no dimensions; it needs at least one")
    return shape


def check_other_dtype(name: str, tensor: Tensor, x: Tensor, features: list[str]) -> None:
    """For a weight or table whose dtype is not x's, as under autocast."""
    check_dtype(name, tensor, (x.dtype, *_NARROW_DTYPES))
    if "mixed_dtypes" not in features:
        features.append("mixed_dtypes")


def matched(names: tuple[str, ...], a: Tensor, b: Tensor, device: str) -> tuple[Tensor, Tensor]:
    """Two float tensors of one shape and dtype. Under autocast, dtypes promote as in `a + b`."""
    dtype = a.dtype
    if b.shape != a.shape:
        raise ValueError(
            f"{names[1]} has shape {tuple(b.shape)}, but {names[0]} has {tuple(a.shape)}"
        )
    if b.dtype is dtype and dtype in FLOAT_DTYPES:
        return a, b
    check_dtype(names[0], a, FLOAT_DTYPES)
    check_dtype(names[1], b, FLOAT_DTYPES)
    if autocast_dtype(device) is None:
        raise TypeError(f"{names[1]} has dtype {dtype_name(b)}, but {names[0]} has {dtype_name(a)}")
    dtype = torch.promote_types(dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def describe(
    x: Tensor,
    device: str,
    index: int | None,
    features: list[str],
    options: dict[str, Any],
    head_dim: int | None = None,
) -> Call:
    elements = x.numel()
    if elements == 0:
        features.append("empty")
    size = size_class(elements)
    return Call(device, index, dtype_name(x), tuple(features), tuple(options), head_dim, None, size)
