"""Tensors in the form that rows.h reads and writes."""

import torch
from torch import Tensor

from kernel_loader.extensions.native import MAX_DIMS

_CONTIGUOUS = torch.contiguous_format


def rows(tensor: Tensor | None) -> Tensor | None:
    """With 1 to MAX_DIMS dimensions and adjacent elements in the last. A view, if it can be."""
    if tensor is None:
        return None
    strides = tensor.stride()
    if not strides:
        return tensor.view(1)
    if strides[-1] != 1:
        tensor = tensor.contiguous()
    return tensor if len(strides) <= MAX_DIMS else tensor.flatten(0, -MAX_DIMS)


def output_like(tensor: Tensor, *_: object) -> Tensor:
    """Also the fake form of any op whose one output is like its first argument."""
    return torch.empty_like(tensor, memory_format=_CONTIGUOUS)


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that arithmetic is done in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
