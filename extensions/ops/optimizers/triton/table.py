# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The table through which one launch reaches many tensors. Each program takes a chunk of one.

It has a column for each tensor. Its rows hold the number of the tensor's first chunk, its size,
and then an address for each role, which is 0 where the role is absent.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.core.waiting import is_stream_capturing
from kernel_loader.extensions.ops.optimizers.layouts import Roles, addresses_of, packed, sizes_of
from kernel_loader.extensions.shared.triton.launch import launch

_CELLS_A_LAUNCH = 128
# Triton compiles a kernel again for an integer that is small, or a multiple of 16.
_LARGE_AND_ODD = 1 << 62 | 1


class Table(NamedTuple):
    cells: Tensor
    tensors: int
    chunks: int


def table_of(roles: Roles, chunk: int) -> Table:
    """The tensors must be flat. Nothing waits for the device."""
    sizes = sizes_of(roles[0])
    head, chunks = _starts_and_sizes(sizes, chunk)
    absent = bytes(len(head) // 2)
    rows = [packed(addresses_of(tensors)) if tensors else absent for tensors in roles]
    cells, on = torch.frombuffer(bytearray().join([head, *rows]), dtype=torch.int64), roles[0][0]
    table = _written(cells.tolist(), on) if _is_capturing(on) else _uploaded(cells, on)
    return Table(table, len(sizes), chunks)


@functools.lru_cache(maxsize=64)
def _starts_and_sizes(sizes: tuple[int, ...], chunk: int) -> tuple[bytes, int]:
    """The table's first two rows, and the number of chunks."""
    *starts, chunks = itertools.accumulate([-(-size // chunk) for size in sizes], initial=0)
    return packed([*starts, *sizes]), chunks


def _is_capturing(on: Tensor) -> bool:
    with torch.cuda.device_of(on):
        return on.is_cuda and is_stream_capturing("cuda")


def _uploaded(host: Tensor, on: Tensor) -> Tensor:
    """torch does not reuse pinned memory until the copy has run."""
    return host.pin_memory().to(on.device, non_blocking=True) if on.is_cuda else host


def _written(cells: list[int], on: Tensor) -> Tensor:
    """A graph keeps a kernel's arguments. A captured copy would read the host at each replay."""
    marked = [cell << 1 | _LARGE_AND_ODD for cell in cells]
    marked += [_LARGE_AND_ODD] * (-len(cells) % _CELLS_A_LAUNCH)
    table = on.new_empty(len(marked), dtype=torch.int64)
    for start in range(0, len(marked), _CELLS_A_LAUNCH):
        some = tuple(marked[start : start + _CELLS_A_LAUNCH])
        launch(_write_cells, (1,), on, table[start:], some, _CELLS_A_LAUNCH, num_warps=1)
    return table


@triton.jit
def _write_cells(Cells, marked, COUNT: tl.constexpr):
    for i in tl.static_range(COUNT):
        tl.store(Cells + i, marked[i] << 2 >> 3)


@triton.jit
def own_chunk(Table, tensors, CHUNK: tl.constexpr):
    """This program's tensor, and the start and length of its part of that."""
    program = tl.program_id(0)
    low, high = program * 0, tensors
    while high - low > 1:  # the last tensor that starts by here, which passes over empty ones
        middle = (low + high) // 2
        has_started = tl.load(Table + middle) <= program
        low, high = tl.where(has_started, middle, low), tl.where(has_started, high, middle)
    start = (program - tl.load(Table + low)) * CHUNK
    return low, start, tl.minimum(tl.load(Table + tensors + low) - start, CHUNK).to(tl.int32)


@triton.jit
def address_of(Column, tensors, ROLE: tl.constexpr, start, DTYPE: tl.constexpr):
    if DTYPE is None:
        address = start * 0
    else:
        address = tl.load(Column + (2 + ROLE) * tensors) + start * (DTYPE.primitive_bitwidth // 8)
    return address


@triton.jit
def in_vectors(addresses, length, BLOCK: tl.constexpr):
    """How much of a chunk moves 16 bytes at a time. `addresses` is the bitwise or of them all."""
    return tl.where(addresses % 16 == 0, length // BLOCK * BLOCK, 0)


@triton.jit
def load(address, at, real, DTYPE: tl.constexpr):
    """`real` is a mask, or None for a whole block of an aligned chunk."""
    if real is None:
        values = tl.load(_aligned(address, DTYPE) + at)
    else:
        values = tl.load(address.to(tl.pointer_type(DTYPE)) + at, real, 0.0)
    return values.to(tl.float32)


@triton.jit
def store(address, at, real, values, DTYPE: tl.constexpr):
    if real is None:
        tl.store(_aligned(address, DTYPE) + at, values.to(DTYPE))
    else:
        tl.store(address.to(tl.pointer_type(DTYPE)) + at, values.to(DTYPE), real)


@triton.jit
def _aligned(address, DTYPE: tl.constexpr):
    # The `&` changes nothing, but keeps the hint off the pointer that unaligned chunks use.
    return tl.multiple_of((address & -16).to(tl.pointer_type(DTYPE)), 16)
