"""What a recording holds: steps, on views of numbered buffers. It keeps no tensor's memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

INPUT, HELD, MADE = "input", "held", "made"  # given to the call; the model's own; temporary
STEP_BYTES = 1500  # roughly, of the memory that a tape takes


class NotReplayableError(Exception):
    """Its message completes the sentence "The pass is not replayed, because ..."."""


class View(NamedTuple):
    buffer: int
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # in bytes, from the first element of the buffer's own tensor


class Buffer(NamedTuple):
    kind: str
    place: int  # among the inputs or the held tensors
    whole: View  # its own tensor
    nbytes: int  # if it is made


class Constant:
    """A tensor that was made from Python's values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.clone()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and same_values(self.tensor, other.tensor)

    __hash__ = None  # type: ignore[assignment]


class TorchStep(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # For each thing that it returns: a new buffer's View, a number that Python read, or None.
    results: tuple[Any, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_needed: bool  # even if nothing reads what it writes


class NativeStep(NamedTuple):
    kernel: Any
    values: tuple[Any, ...]  # of its fields
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    is_needed: bool = False


Step = TorchStep | NativeStep


class Tape(NamedTuple):
    buffers: list[Buffer]
    steps: list[Step]
    outputs: list[Any]  # views and constants
    structure: Any  # into which they are put back


def viewed(whole: Tensor, view: View) -> Tensor:
    _, dtype, size, stride, offset = view
    start = (whole.storage_offset() * whole.itemsize + offset) // dtype.itemsize
    if whole.dtype is dtype:
        return whole.as_strided(size, stride, start)
    return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), start, size, stride)


def same_values(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
