"""When the host may look at a tensor's values: on an accelerator, that waits for its queue."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.indices import assert_later, check_values, has_assertions
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import jit_tracing


def is_on_host(tensor: Tensor) -> bool:
    return _is_host(tensor.device)


def may_wait_for(tensor: Tensor) -> bool:
    """Whether it can be read at all: not while a program is traced, or a device graph captured."""
    return can_read(tensor) and not is_capturing(tensor.device)


def stays_unread(indices: Tensor) -> bool:
    """Whether to leave them to kernels and assertions. Under torch.jit.trace they are read."""
    if not is_compiling() and jit_tracing():
        return False
    return checks_by_itself(indices.device) or not may_wait_for(indices)


def checks_by_itself(device: torch.device) -> bool:
    """Whether it is an accelerator on which torch has assertions."""
    return not _is_host(device) and (device.type == "meta" or has_assertions(device.type))


def is_capturing(device: torch.device) -> bool:
    return not (_is_host(device) or is_compiling()) and is_stream_capturing(device.type)


def is_stream_capturing(device_type: str) -> bool:
    """Whether a graph is being recorded on the current device of this type."""
    ask = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    try:
        return ask is not None and bool(ask())
    except RuntimeError:  # this build of torch cannot capture
        return False


def check_without_waiting(holds: Tensor, message: str) -> None:
    """As `check_values`, but by an assertion on the device where torch has one."""
    if checks_by_itself(holds.device):
        assert_later(holds.all() if holds.dim() else holds, message)
    else:
        check_values(holds, message)


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"
