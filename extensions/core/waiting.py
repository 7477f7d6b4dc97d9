"""When the host may look at a tensor's values: on an accelerator, that waits for its queue."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.indices import assert_later, check_values, has_assertions
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import jit_tracing


class _Thread(threading.local):
    recording: object = None  # a token of the pass that is being recorded for a graph


_thread = _Thread()


@contextlib.contextmanager
def recording_for_a_graph(is_on: bool = True) -> Iterator[None]:
    """Inside, calls run, but take the steps that they would take in a capture."""
    before, _thread.recording = _thread.recording, object() if is_on else None
    try:
        yield
    finally:
        _thread.recording = before


def graph_recording() -> object:
    """None outside `recording_for_a_graph`, and another object in each."""
    return _thread.recording


def is_on_host(tensor: Tensor) -> bool:
    return _is_host(tensor.device)


def is_host(device: torch.device) -> bool:
    return _is_host(device)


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
    if _is_host(device) or is_compiling():
        return False
    return _thread.recording is not None or is_stream_capturing(device.type)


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
