"""GGUF's block formats, in plain torch: their fields, their values, and how kernels lay them out.

In a packed weight, 32 rows form a panel. Each field of a block is followed by the same field of
the panel's other rows, so that a kernel loads one vector with a row in each lane.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

Name = Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4"]
NUMBERS = {name: number for number, name in enumerate(get_args(Name))}  # as the kernels know them
NAMES: dict[int, str] = dict(enumerate(NUMBERS))
FLOATS = -1  # in place of a format's number

PANEL_ROWS = 32
_FIELD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Format(NamedTuple):
    values: int  # in a block
    size: int  # of a block, in bytes
    scales: slice  # float16 fields, or one byte of exponent; the rest is packed four at a time
    decode: Callable[[Tensor], Tensor]  # from (..., size) bytes to (..., values) in float32

    @property
    def scale_size(self) -> int:
        return int(min(self.scales.stop - self.scales.start, 2))

    def scale_bytes(self, scales: Tensor) -> Tensor:
        """From (..., fields) floats to the nearest that a block can store."""
        if self.scale_size == 2:
            return scales.half().contiguous().view(torch.uint8)
        return (scales.float().abs().log2().round() + 128).clamp(0, 255).to(torch.uint8)

    def has_bad_scale(self, blocks: Tensor) -> bool:
        """Whether some code of some block would not stand for a finite value."""
        if self.scale_size == 1:
            return bool((blocks[..., self.scales] > 252).any())
        high_bytes = blocks[..., self.scales][..., 1::2]
        return bool((high_bytes & 0x7C == 0x7C).any())

    def spans(self) -> list[tuple[int, int, int]]:
        """The start, end and field size of each part of a block."""
        start, end = self.scales.start, self.scales.stop
        spans = (0, start, 4), (start, end, min(end - start, 2)), (end, self.size, 4)
        return [span for span in spans if span[0] < span[1]]


def pack(blocks: Tensor, format: Format) -> Tensor:
    """From (rows, blocks, bytes) to (panels, blocks, 32 * bytes), with rows of zeros to fill."""
    rows, count, _ = blocks.shape
    panels = -(-rows // PANEL_ROWS)
    if rows % PANEL_ROWS:
        blocks = F.pad(blocks, (0, 0, 0, 0, 0, panels * PANEL_ROWS - rows))
    by_panel, parts = blocks.reshape(panels, PANEL_ROWS, count, format.size), []
    for start, end, unit in format.spans():
        fields = by_panel[..., start:end].unflatten(3, (-1, unit))
        if blocks.is_cpu:  # which moves a whole field as fast as one byte
            fields = fields.clone(memory_format=torch.contiguous_format).view(_FIELD_DTYPES[unit])
        parts.append(fields.permute(0, 2, 3, 1, 4).contiguous().flatten(2).view(torch.uint8))
    return torch.cat(parts, 2)


def unpack(packed: Tensor, format: Format) -> Tensor:
    """The reverse of `pack`, with the filling rows."""
    parts = [
        packed[..., PANEL_ROWS * start : PANEL_ROWS * end]
        .unflatten(2, (-1, PANEL_ROWS, unit))
        .permute(0, 3, 1, 2, 4)
        .flatten(3)
        for start, end, unit in format.spans()
    ]
    return torch.cat(parts, 3).flatten(0, 1)


def float16_at(blocks: Tensor, offset: int) -> Tensor:
    """By arithmetic, because tracers and some devices cannot view bytes as another dtype."""
    low, high = blocks[..., offset : offset + 1].float(), blocks[..., offset + 1 : offset + 2].int()
    exponent, fraction = high // 4 % 32, high % 4 * 256 + low
    steps = torch.where(exponent > 0, fraction + 1024, 2 * fraction)
    powers = torch.tensor([2.0 ** (e - 25) for e in range(32)], dtype=low.dtype, device=low.device)
    return steps * powers[exponent.long()] * (1 - high // 128 * 2)


def split_fields(bytes_: Tensor, bits: int, run: int) -> Tensor:
    """Splits each run of bytes into runs of fields, the lowest bits first."""
    runs = bytes_.unflatten(-1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, -1).flatten(-2)


def joined_fields(fields: Tensor, bits: int, run: int) -> Tensor:
    """The reverse of `split_fields`."""
    joined: Tensor
    joined, *later = fields.unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    for place, field in enumerate(later, 1):
        joined = joined.add(field, alpha=1 << place * bits)
    return joined.flatten(-2)


def _signed(bytes_: Tensor) -> Tensor:
    return (bytes_ ^ 128).float() - 128


def _q8_0(blocks: Tensor) -> Tensor:
    return float16_at(blocks, 0) * _signed(blocks[..., 2:])


def _codes(blocks: Tensor, bits: int) -> Tensor:
    """Of the four formats that end in 16 bytes of low bits, after any 4 of fifth bits."""
    codes = split_fields(blocks[..., -16:], 4, 16)
    return (codes if bits == 4 else codes + 16 * split_fields(blocks[..., -20:-16], 1, 1)).float()


def _centred(bits: int) -> Callable[[Tensor], Tensor]:
    return lambda blocks: float16_at(blocks, 0) * (_codes(blocks, bits) - 2 ** (bits - 1))


def _from_least(bits: int) -> Callable[[Tensor], Tensor]:
    return lambda blocks: float16_at(blocks, 0) * _codes(blocks, bits) + float16_at(blocks, 2)


def _super_block(blocks: Tensor) -> Tensor:
    """q4_k and q5_k: each group of 32 has six bits of scale and six of offset."""
    codes = split_fields(blocks[..., -128:], 4, 32)
    if blocks.shape[-1] > 144:
        codes = codes + 16 * split_fields(blocks[..., 16:48], 1, 32)
    shared, factors = split_fields(blocks[..., 12:16], 4, 4), []
    for which in (0, 1):
        own = blocks[..., 4 + 4 * which : 8 + 4 * which]
        later = shared[..., 4 * which : 4 + 4 * which] + 16 * (own >> 6)
        factors.append(float16_at(blocks, 2 * which) * torch.cat([own & 63, later], -1))
    scales, offsets = (factor[..., None] for factor in factors)
    return torch.flatten(scales * codes.unflatten(-1, (8, 32)) - offsets, -2)


def _q6_k(blocks: Tensor) -> Tensor:
    codes = split_fields(blocks[..., :128], 4, 64) + 16 * split_fields(blocks[..., 128:192], 2, 32)
    scales = float16_at(blocks, 208) * _signed(blocks[..., 192:208])
    return torch.flatten(scales[..., None] * (codes.unflatten(-1, (16, 16)).float() - 32), -2)


def _mxfp4(blocks: Tensor) -> Tensor:
    """A power of two, and floats of four bits. Those are doubled here, which makes them whole."""
    codes = split_fields(blocks[..., 1:], 4, 16).float()
    steps = codes % 8
    sizes = steps + (steps - 4).relu() + 2 * (steps - 6).relu()  # 0, 1, 2, 3, 4, 6, 8, 12
    powers = codes.new_tensor([2.0 ** (exponent - 128) for exponent in range(256)])
    return powers[blocks[..., :1].long()] * torch.where(codes < 8, sizes, -sizes)


FORMATS: dict[str, Format] = {
    "q8_0": Format(32, 34, slice(0, 2), _q8_0),
    "q4_0": Format(32, 18, slice(0, 2), _centred(4)),
    "q4_1": Format(32, 20, slice(0, 4), _from_least(4)),
    "q5_0": Format(32, 22, slice(0, 2), _centred(5)),
    "q5_1": Format(32, 24, slice(0, 4), _from_least(5)),
    "q4_k": Format(256, 144, slice(0, 4), _super_block),
    "q5_k": Format(256, 176, slice(0, 4), _super_block),
    "q6_k": Format(256, 210, slice(208, 210), _q6_k),
    "mxfp4": Format(32, 17, slice(0, 1), _mxfp4),
}
