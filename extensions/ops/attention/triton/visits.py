# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Which blocks of the other side's tokens a program visits.

A block is clear if all its scores are visible and no mask adds to them. Any other that shows a
score is an edge. Kernels mask only the edges, and never visit the rest.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.attention.triton.addressing import kernel
from kernel_loader.extensions.ops.attention.triton.scores import load_mask, shows

_ROWS = tl.constexpr(32)  # of the mask, read at once


@triton.jit
def band_blocks(first, count, own_length, length, before, after, STEP: tl.constexpr):
    """For `count` own tokens: blocks `begin` to `end` reach the band, and `low` to `high` fill it.

    The band goes from `before` ahead of the diagonal to `after` past it.
    """
    top = first + length - own_length
    bottom = tl.minimum(first + count, own_length) - 1 + length - own_length
    begin, low, high, end = length * 0, length * 0, length // STEP, tl.cdiv(length, STEP)
    if after is not None:
        end = tl.minimum(tl.cdiv(tl.maximum(bottom + after + 1, 0), STEP), end)
        high = tl.minimum(tl.maximum(top + after + 1, 0) // STEP, high)
    if before is not None:
        begin = tl.minimum(tl.maximum(top - before, 0) // STEP, end)
        low = tl.minimum(tl.cdiv(tl.maximum(bottom - before, 0), STEP), end)
    return begin, low, tl.maximum(high, low), end


@triton.jit
def own_visits(
    visits, sequence, head, block, heads, blocks, mask_batch, mask_head, length, STEP: tl.constexpr
):
    """A program's part of what `survey` wrote. Where the mask is broadcast, so is that."""
    index = tl.where(mask_batch != 0, sequence, 0)
    index = tl.where(mask_head != 0, index * heads + head, index)
    return visits + (index * blocks + block) * (tl.cdiv(length, STEP) + 1)


@triton.jit
def visit_count(band, visits):
    return band[3] - band[0] if visits is None else tl.load(visits)


@triton.jit
def visit(band, visits, n, STEP: tl.constexpr):
    """The first token of a program's nth block, and whether that is an edge."""
    if visits is None:
        block = band[0] + n
        is_edge = (block < band[1]) | (block >= band[2])
    else:
        entry = tl.load(visits + 1 + n)
        block, is_edge = entry >> 1, (entry & 1) != 0
    return block * STEP, is_edge


# fmt: off
@kernel
def survey(
    mask, mask_batch: tl.int64, mask_head: tl.int64, own_stride: tl.int64, stride: tl.int64,
    heads: tl.int32, members: tl.int32, own_length: tl.int32, length: tl.int32, before, after,
    visits, OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Writes each program's count of blocks, then for each twice its number, plus 1 for an edge.

    Each of its `heads` stands for `members` heads of the mask.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(own_length, OWN)
    first, pair = (program % blocks).to(tl.int32) * OWN, program // blocks
    mask += pair // heads * mask_batch + pair % heads * members * mask_head
    visits += program * (tl.cdiv(length, STEP) + 1)
    last = first + 1 if own_stride == 0 else tl.minimum(first + OWN, own_length)
    begin, low, high, end = band_blocks(first, OWN, own_length, length, before, after, STEP)
    count = begin * 0
    for block in range(begin, end):
        other = block * STEP + tl.arange(0, STEP)[None, :]
        shown, altered = tl.zeros([_ROWS, STEP], tl.int32), tl.zeros([_ROWS, STEP], tl.int32)
        for member in range(members):
            for row in range(first, last, _ROWS):
                own = row + tl.arange(0, _ROWS)[:, None]
                real = (own < last) & (other < length)
                values = load_mask(mask + member * mask_head, own, own_stride, other, stride, real)
                alters = values != 0 if values.dtype.is_floating() else values == 0
                shown |= shows(values).to(tl.int32)
                altered |= (alters & real).to(tl.int32)
        is_shown = tl.max(shown) != 0
        is_edge = (tl.max(altered) != 0) | (block < low) | (block >= high)
        tl.store(visits + 1 + count, 2 * block + is_edge.to(tl.int32), is_shown)
        count += is_shown.to(tl.int32)
    tl.store(visits, count)
