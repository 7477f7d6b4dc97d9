"""How a GPU holds a weight's blocks: each row is a few planes, each with one field of all blocks.

In order, and padded to 16 bytes:

- The low bits of the codes, unsigned. With four, a byte has column c, and then column c + `width`.
- Any high bits. Byte j of a group's word has those of the columns j, j + 4 and so on.
- The scale of each group, followed by its least if it has one. Six-bit ones are widened to bytes.
- The float16 factors of each block of 256.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.shared.blocks.formats import (
    FORMATS,
    PANEL_ROWS,
    joined_fields,
    split_fields,
)

_ALIGNMENT = 16


class _Bits(NamedTuple):
    """Some bits of each code, in a GGUF block."""

    place: slice
    each: int
    run: int


class _Block(NamedTuple):
    low: _Bits
    high: _Bits | None
    of_groups: slice
    of_block: slice = slice(0, 0)
    middle: int = 0  # the code of zero


_BLOCKS = {
    "q8_0": _Block(_Bits(slice(2, 34), 8, 32), None, slice(0, 2), middle=128),
    "q4_0": _Block(_Bits(slice(2, 18), 4, 16), None, slice(0, 2), middle=8),
    "q4_1": _Block(_Bits(slice(4, 20), 4, 16), None, slice(0, 4)),
    "q5_0": _Block(_Bits(slice(6, 22), 4, 16), _Bits(slice(2, 6), 1, 1), slice(0, 2), middle=16),
    "q5_1": _Block(_Bits(slice(8, 24), 4, 16), _Bits(slice(4, 8), 1, 1), slice(0, 4)),
    "q4_k": _Block(_Bits(slice(16, 144), 4, 32), None, slice(4, 16), slice(0, 4)),
    "q5_k": _Block(
        _Bits(slice(48, 176), 4, 32), _Bits(slice(16, 48), 1, 32), slice(4, 16), slice(0, 4)
    ),
    "q6_k": _Block(
        _Bits(slice(0, 128), 4, 64), _Bits(slice(128, 192), 2, 32), slice(192, 208),
        slice(208, 210), middle=32,
    ),
    "mxfp4": _Block(_Bits(slice(1, 17), 4, 16), None, slice(0, 1)),
}  # fmt: skip
_SIX_BIT_SCALES = ("q4_k", "q5_k")


class Layout(NamedTuple):
    """Of a row, for the kernels. A weight is `scale * (code - middle) + least`."""

    format: str  # or "floats", which has one plane, and counts elements in place of bytes
    inputs: int
    width: int  # of the first plane
    stride: int
    step: int = 1  # from one column to the next
    low_bits: int = 0
    high_bits: int = 0
    middle: int = 0
    has_least: bool = False
    group: int = 32  # the columns that share a scale
    group_bytes: int = 0
    block_bytes: int = 0
    high_at: int = 0
    groups_at: int = 0
    blocks_at: int = 0
    end: int = 0
    is_aligned: bool = False  # whether each row is known to start at a multiple of 16 bytes


def layout_of(format: str, inputs: int) -> Layout:
    block, count = _BLOCKS[format], inputs // FORMATS[format].values
    low_bits, high_bits = block.low.each, block.high.each if block.high else 0
    width = inputs if low_bits == 8 else -(-inputs // 64) * 32
    group, block_bytes = 16 if format == "q6_k" else 32, _size(block.of_block)
    scale_bytes = 16 if format in _SIX_BIT_SCALES else _size(block.of_groups)
    groups_at = width + inputs * high_bits // 8
    blocks_at = groups_at + count * scale_bytes
    end = blocks_at + count * block_bytes
    return Layout(
        format, inputs, width, -(-end // _ALIGNMENT) * _ALIGNMENT, 1,
        low_bits, high_bits, block.middle, not block.middle and format != "mxfp4",
        group, scale_bytes * group // FORMATS[format].values, block_bytes,
        width, groups_at, blocks_at, end, True,
    )  # fmt: skip


def uses_planes(device: torch.device) -> bool:
    return device.type == "cuda"


def is_planes(packed: Tensor) -> bool:
    """The other packing has three dimensions. In both, the first counts panels of 32 rows."""
    return packed.dim() == 4


def planes_shape(format: str, outputs: int, inputs: int) -> tuple[int, ...]:
    pieces = layout_of(format, inputs).stride // _ALIGNMENT
    return -(-outputs // PANEL_ROWS), PANEL_ROWS, pieces, _ALIGNMENT


def to_planes(blocks: Tensor, format: str) -> Tensor:
    """From (rows, blocks, bytes), with rows of zeros to fill the last panel."""
    block, (rows, count, _) = _BLOCKS[format], blocks.shape
    layout = layout_of(format, count * FORMATS[format].values)
    low = _split(blocks, block.low)
    if layout.low_bits == 8:
        planes = [low ^ 128]
    else:
        planes = [joined_fields(F.pad(low, (0, 2 * layout.width - layout.inputs)), 4, layout.width)]
    if block.high:
        planes.append(joined_fields(_split(blocks, block.high), block.high.each, 4))
    scales = blocks[..., block.of_groups]
    planes.append((_widened(scales) if format in _SIX_BIT_SCALES else scales).flatten(1))
    planes.append(blocks[..., block.of_block].flatten(1))
    filled = F.pad(torch.cat(planes, 1), (0, layout.stride - layout.end, 0, -rows % PANEL_ROWS))
    return filled.reshape(planes_shape(format, rows, layout.inputs))


def from_planes(rows: Tensor, format: str, inputs: int) -> Tensor:
    """From (rows, pieces, 16) to (rows, blocks, bytes)."""
    block, layout = _BLOCKS[format], layout_of(format, inputs)
    count = inputs // FORMATS[format].values
    if not count:
        return rows.new_empty((len(rows), 0, FORMATS[format].size))
    places = [layout.high_at, layout.groups_at, layout.blocks_at, layout.end]
    low, high, scales, factors, _ = rows.flatten(1).tensor_split(places, 1)

    def by_block(plane: Tensor) -> Tensor:
        return torch.unflatten(plane, 1, (count, plane.shape[1] // count))

    def field(codes: Tensor, bits: _Bits) -> dict[int, Tensor]:
        return {bits.place.start: by_block(joined_fields(codes, bits.each, bits.run))}

    low = low ^ 128 if layout.low_bits == 8 else split_fields(low, 4, layout.width)[:, :inputs]
    scales = _narrowed(by_block(scales)) if format in _SIX_BIT_SCALES else by_block(scales)
    fields = {block.of_block.start: by_block(factors), block.of_groups.start: scales}
    fields.update(field(low, block.low))
    if block.high:
        fields.update(field(split_fields(high, block.high.each, 4), block.high))
    return torch.cat([fields[start] for start in sorted(fields)], 2)


def _size(place: slice) -> int:
    return int(place.stop - place.start)


def _split(blocks: Tensor, bits: _Bits) -> Tensor:
    field = blocks[..., bits.place]
    return (field if bits.each == 8 else split_fields(field, bits.each, bits.run)).flatten(1)


def _widened(six_bits: Tensor) -> Tensor:
    """From 12 bytes to the scale and the least of each of eight groups."""
    own = six_bits[..., :8]
    later = split_fields(six_bits[..., 8:], 4, 4) + 16 * (own >> 6)
    halves = [half.unflatten(-1, (2, 4)).mT.flatten(-2) for half in (own & 63, later)]
    return torch.cat(halves, -1)


def _narrowed(pairs: Tensor) -> Tensor:
    first, later = pairs.unflatten(-1, (2, 4, 2)).mT.flatten(-2).unbind(-2)
    return torch.cat([first + 64 * (later >> 4), joined_fields(later & 15, 4, 4)], -1)
