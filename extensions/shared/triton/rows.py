"""Describing tensors of any strides as rows, and dividing those among a kernel's programs.

`tiles.py` is the other half, which reads these descriptions inside a kernel.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TILE_ELEMENTS = 2048  # narrow rows share a program up to this
_WARP_ELEMENTS = 512  # 16 bytes for each of AMD's 64 threads
_MOST_WARPS = 16
_SPLIT_BLOCK = 2048

Numbers = tuple[int, ...]
_View = tuple[Numbers, Numbers]  # a shape and its strides


class Rows(NamedTuple):
    height: int
    width: int
    sizes: Numbers  # coded: the width, the height, then the inner dimensions that make up a row
    # Coded, for each tensor: from the innermost of those dimensions to the outermost, and then
    # that of the columns, unless it is 1.
    strides: tuple[Numbers | None, ...]
    unit: int  # the elements in 16 bytes if that divides the width and all those strides, else 1
    tile_height: int
    block: int  # a tile's width
    down: int  # the tiles in each direction
    across: int
    warps: int

    @property
    def grid(self) -> tuple[int]:
        return (self.down * self.across,)

    @property
    def constants(self) -> tuple[int, int, int]:
        """A kernel's UNIT, ROWS and BLOCK."""
        return self.unit, self.tile_height, self.block


def rows_of(x: Tensor, *others: Tensor | None, widest: int, span: int | None = None) -> Rows:
    """The others broadcast to x. A row past `widest` is split.

    With `span` they are tables of that width, which lack the heads, x's last dimension but one.
    It checks what a kernel relies on, since a traced program may be given any tensors.
    """
    views = [None if other is None else (other.shape, other.stride()) for other in others]
    return _rows(x.dtype, widest, span, (x.shape, x.stride()), *views)


@functools.lru_cache(maxsize=1024)
def _rows(
    dtype: torch.dtype, widest: int, span: int | None, x: _View, *others: _View | None
) -> Rows:
    if dtype not in _DTYPES:
        raise ValueError(f"the kernel takes float32, bfloat16 or float16, not {dtype}")
    *outer, width = shape = x[0] or (1,)
    spanned = width if span is None else span
    if span is not None:
        others = tuple(view and _shared_by_heads(view) for view in others)
    given = [_broadcast(x, shape), *(v and _broadcast(v, (*outer, spanned)) for v in others)]
    height, steps = math.prod(outer), [strides[:-1] for strides in given if strides]
    single = [_single_step(outer, step) for step in steps]
    if span is None and None not in single:  # rows of tables seldom merge: not worth a compilation
        outer, given = [height], [s and (_single_step(outer, s[:-1]) or 0, s[-1]) for s in given]

    unit = 16 // dtype.itemsize
    if math.gcd(width, spanned, *(step for s in given if s for step in s[:-1])) % unit:
        unit, widest = 1, widest // 2  # each element then needs registers for its own address
    block = 1 << max(width - 1, 1).bit_length()
    block = block if width <= widest else min(widest, _SPLIT_BLOCK)
    tile_height = max(_TILE_ELEMENTS // block, 1)
    return Rows(
        height,
        width,
        _coded([width, height, *outer[:0:-1]]),
        tuple(s and _coded([*s[-2::-1], *([] if s[-1] == 1 else s[-1:])]) for s in given),
        unit,
        tile_height,
        block,
        -(-height // tile_height),
        -(-width // block),
        min(tile_height * block // _WARP_ELEMENTS, _MOST_WARPS),
    )


def _shared_by_heads(table: _View) -> _View:
    shape, strides = table
    return (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])


def _broadcast(view: _View, shape: Numbers) -> Numbers:
    """Its strides in that shape: 0 where nothing steps, but 1 for a lone column."""
    missing = len(shape) - len(view[0])
    sizes, strides = (1,) * missing + tuple(view[0]), (0,) * missing + view[1]
    if missing < 0 or any(own not in (1, size) for own, size in zip(sizes, shape, strict=True)):
        raise ValueError(f"a tensor of shape {tuple(view[0])} does not fit {tuple(shape)}")
    *steps, column = (0 if size == 1 else step for size, step in zip(sizes, strides, strict=True))
    return *steps, column if shape[-1] > 1 else 1


def _single_step(sizes: Sequence[int], strides: Numbers) -> int | None:
    """From each row to the next, if it is always the same."""
    dims = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(dims)):
        return None
    return dims[-1][1] if dims else 0


def coded(number: int) -> int:
    """Triton compiles anew for an integer that is 1 or a multiple of 16. This is never either.

    It also makes a number 64 bits wide from 2**30 on, so that a tile's last index cannot overflow.
    """
    return 2 * number + 3


def _coded(numbers: Sequence[int]) -> Numbers:
    return tuple(map(coded, numbers))
