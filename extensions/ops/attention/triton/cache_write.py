# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel of `kv_cache_write`."""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.attention.cache_indices import BAD_SLOT
from kernel_loader.extensions.ops.attention.triton.addressing import aligned, kernel

_BAD_SLOT = tl.constexpr(BAD_SLOT)
_COMPARED_AT_ONCE = tl.constexpr(512)


# fmt: off
@triton.jit
def _copy_token(
    source, source_head, target, target_head, heads, SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
):
    source_head, target_head = aligned(source_head, ALIGN), aligned(target_head, ALIGN)
    for first_head in range(0, heads, HEADS):
        head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[:, None]
        for first in range(0, DIM, WIDTH):
            columns = (first + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
            real = (head < heads) & (columns < DIM)
            tile = tl.load(source + head * source_head + columns * SOURCE_STRIDE, real)
            tl.store(target + head * target_head + columns * TARGET_STRIDE, tile, real)


@kernel
def write_tokens(
    k, k_token: tl.int64, k_head: tl.int64, K_STRIDE: tl.constexpr,
    v, v_token: tl.int64, v_head: tl.int64, V_STRIDE: tl.constexpr,
    k_cache, kc_block: tl.int64, kc_token: tl.int64, kc_head: tl.int64, KC_STRIDE: tl.constexpr,
    v_cache, vc_block: tl.int64, vc_token: tl.int64, vc_head: tl.int64, VC_STRIDE: tl.constexpr,
    slots, first: tl.int64, page: tl.int64, capacity: tl.int64,
    heads: tl.int32, D: tl.constexpr, DV: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
):
    """A program copies one token, unless a later one of this launch has the same slot."""
    own, count = tl.program_id(0), tl.num_programs(0)
    token = first.to(tl.int64) + own
    slot = tl.load(slots + token)
    tl.device_assert((slot >= -1) & (slot < capacity), _BAD_SLOT)
    if (slot < 0) | (slot >= capacity):
        return
    repeats = tl.zeros([_COMPARED_AT_ONCE], tl.int32)
    for start in range(own + 1, count, _COMPARED_AT_ONCE):
        later = start + tl.arange(0, _COMPARED_AT_ONCE)
        others = tl.load(slots + first + later, later < count, -1)
        repeats |= (others == slot).to(tl.int32)
    if tl.max(repeats) == 0:
        block, offset = slot.to(tl.int64) // page, slot.to(tl.int64) % page
        k += aligned(token * k_token, ALIGN)
        v += aligned(token * v_token, ALIGN)
        k_cache += aligned(block * kc_block + offset * kc_token, ALIGN)
        v_cache += aligned(block * vc_block + offset * vc_token, ALIGN)
        _copy_token(k, k_head, k_cache, kc_head, heads, K_STRIDE, KC_STRIDE, D, HEADS, WIDTH, ALIGN)
        _copy_token(
            v, v_head, v_cache, vc_head, heads, V_STRIDE, VC_STRIDE, DV, HEADS, WIDTH, ALIGN
        )
