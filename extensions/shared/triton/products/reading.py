# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Reading the planes of a quantized row, which `blocks/planes.py` describes.

`Row` points to the first byte of a row, and `groups` counts the columns that share a scale.
"""

import triton
import triton.language as tl


@triton.jit
def field(Row, groups, real, NAME: tl.constexpr, LAYOUT: tl.constexpr):
    """The "high" bits of these groups, or the raw scales of the "group" or of its "block"."""
    if NAME == "high":
        Field = (Row + LAYOUT.high_at).to(tl.pointer_type(tl.uint32)) + groups
    elif NAME == "group":
        Field = _typed(Row + LAYOUT.groups_at, LAYOUT.group_bytes) + groups
    else:
        blocks = groups >> (3 if LAYOUT.group == 32 else 4)
        Field = _typed(Row + LAYOUT.blocks_at, LAYOUT.block_bytes) + blocks
    return tl.load(Field, real, 0)


@triton.jit
def _typed(Bytes, SIZE: tl.constexpr):
    if SIZE == 4:
        Typed = Bytes.to(tl.pointer_type(tl.uint32))
    elif SIZE == 2:
        Typed = Bytes.to(tl.pointer_type(tl.uint16))
    else:
        Typed = Bytes
    return Typed


@triton.jit
def _float16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def scale_of(group, block, LAYOUT: tl.constexpr):
    if LAYOUT.format == "mxfp4":  # an exponent, of which the least gives a denormal
        scale = tl.maximum(group.to(tl.uint32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif LAYOUT.block_bytes > 0:
        scale = _float16(block) * group.to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32)
    else:
        scale = _float16(group)
    return scale


@triton.jit
def least_of(group, block, LAYOUT: tl.constexpr):
    if LAYOUT.block_bytes > 0:
        least = -_float16(block >> 16) * (group >> 8).to(tl.float32)
    else:
        least = _float16(group >> 16)
    return least


@triton.jit
def small_floats(codes, shift):
    """The 4-bit floats in `codes >> shift`, times 2 ** -126. One product moves all four bits."""
    return (codes * (0x10400000 >> shift) & 0x81C00000).to(tl.float32, bitcast=True)


@triton.jit
def values_of(codes, Row, groups, real, LAYOUT: tl.constexpr, dtype: tl.constexpr):
    """From the low bits of whole groups, along a last dimension that the other arguments lack.

    They are exact in float32. A code becomes a float as the fraction of a power of two.
    """
    group = tl.expand_dims(field(Row, groups, real, "group", LAYOUT), -1)
    block = group
    if LAYOUT.block_bytes > 0:
        block = tl.expand_dims(field(Row, groups, real, "block", LAYOUT), -1)
    if LAYOUT.high_bits > 0:
        columns = tl.arange(0, LAYOUT.group)
        high = tl.expand_dims(field(Row, groups, real, "high", LAYOUT), -1)
        high = high >> (columns % 4 * 8 + columns // 4 * LAYOUT.high_bits).to(tl.uint32)
        codes = codes.to(tl.uint32) | (high & (1 << LAYOUT.high_bits) - 1) << 4
    scale = scale_of(group, block, LAYOUT)

    HALF_SCALE: tl.constexpr = LAYOUT.group_bytes == 2 and LAYOUT.block_bytes == 0
    if LAYOUT.format == "mxfp4":
        values = small_floats(codes.to(tl.uint32), 0) * 2.0**126 * scale
    elif HALF_SCALE and dtype == tl.float16:
        values = (codes.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True)
        values = (values - (1024 + LAYOUT.middle)) * group.to(tl.float16, bitcast=True)
    elif HALF_SCALE and dtype == tl.bfloat16 and LAYOUT.low_bits == 4:
        values = (codes.to(tl.int16) | 0x4300).to(tl.bfloat16, bitcast=True)
        values = (values - (128 + LAYOUT.middle)).to(tl.bfloat16) * scale.to(tl.bfloat16)
    else:
        BASE: tl.constexpr = 32768 if LAYOUT.low_bits == 8 else 128
        if LAYOUT.low_bits == 8:
            values = (codes.to(tl.int32) << 8 | 0x47000000).to(tl.float32, bitcast=True)
        else:
            values = (codes.to(tl.int32) << 16 | 0x43000000).to(tl.float32, bitcast=True)
        if dtype == tl.float32:
            values = (values - (BASE + LAYOUT.middle)) * scale
            if LAYOUT.has_least:
                values += least_of(group, block, LAYOUT)
        else:
            offset = -(BASE + LAYOUT.middle) * scale
            if LAYOUT.has_least:
                offset += least_of(group, block, LAYOUT)
            values = values * scale + offset
    return values.to(dtype)
