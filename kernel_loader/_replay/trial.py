"""Trying a recording: on state that is put back afterwards, and against the eager call."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kernel_loader._replay.tape import same_values
from kernel_loader.extensions.core.torch_private import tree_flatten

ANOTHER_RESULT = "its recording gave another result"
# Of a result's norm. A graph has other tiles and lengths than the eager call, so it rounds in other
# places, in every layer. One that missed a step or read the wrong memory is off by the whole norm.
_ROUNDING, _ROUNDING_IN_BFLOAT16 = 0.01, 0.08
_COMPARED_AT_ONCE = 1 << 22


@contextlib.contextmanager
def put_back(states: Sequence[Tensor]) -> Iterator[None]:
    saved = [*map(Tensor.clone, states)]
    try:
        yield
    finally:
        for state, old in zip(states, saved, strict=True):
            state.copy_(old)


def is_same(first: Any, second: Any) -> bool:
    return _agree(first, second, same_values)


def is_close(found: Any, wanted: Any, dtypes: Collection[torch.dtype]) -> bool:
    """For a pass that computes in these dtypes."""
    allowed = _ROUNDING_IN_BFLOAT16 if torch.bfloat16 in dtypes else _ROUNDING
    try:
        return _agree(found, wanted, lambda a, b: _is_within(allowed, a, b))
    except torch.OutOfMemoryError:
        return False


def _agree(first: Any, second: Any, agree: Callable[[Tensor, Tensor], bool]) -> bool:
    (ours, structure), (theirs, other) = tree_flatten(first), tree_flatten(second)
    return structure == other and all(
        agree(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b or a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _is_within(allowed: float, found: Tensor, wanted: Tensor) -> bool:
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape) or not found.is_floating_point():
        return same_values(found, wanted)
    norms = []
    for a, b in zip(*(t.flatten().split(_COMPARED_AT_ONCE) for t in (found, wanted)), strict=True):
        a, b = a.double(), b.double()
        is_equal = (a == b) | (a.isnan() & b.isnan())
        sizes = (a - b).masked_fill(is_equal, 0), b.nan_to_num(0, 0, 0)
        norms.append(torch.stack([*map(vector_norm, sizes)]))
    error, size = vector_norm(torch.stack(norms), dim=0).tolist()
    return bool(error <= allowed * size)
