"""Autocast by a tensor's own device type, including types that have no autocast."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.tracing import constant_result


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast lowers to on this device type, or None while it is off."""
    if device_type != "cpu" and not _has_autocast(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as autocast does, which leaves float64 and non-floating tensors alone."""
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    return tensor.to(dtype)


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """For arithmetic that must stay in the dtype it is written in."""
    if autocast_dtype(device_type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


@constant_result
def _has_autocast(device_type: str) -> bool:
    return bool(torch.amp.autocast_mode.is_autocast_available(device_type))
