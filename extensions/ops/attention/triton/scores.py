# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""From the products of queries and keys to their scores and weights.

Kernels hold a score as a `logit`, in units of `Scoring.unit`. With no bias that unit is the scale
or the softcap, which then costs nothing: it joins the factor that `exp2` needs anyway. The factor
is applied after the row's peak is subtracted, so that no score is too large for it.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.functions import tanh

_LARGEST = tl.constexpr(3.4e38)
_LONGEST_CHAIN, _CHAIN = tl.constexpr(64), tl.constexpr(32)


class Scoring(NamedTuple):
    """An option that is off is None, which Triton resolves when it compiles."""

    scale: float
    unit: float
    factor: float  # the unit, in powers of two
    before_cap: float | None  # multiplies the products
    capped: int | None
    roughly: int | None  # by NVIDIA's tanh instruction, which is precise enough for bfloat16
    after_cap: float | None
    left: int | None
    right: int | None
    slopes: Any
    sinks: Any
    seed: Any
    dropout_p: float
    kept_scale: float


def unit_of(scale: float, softcap: float, is_biased: bool) -> float | None:
    """What one logit is worth, or None if logits must be the scores themselves."""
    last = softcap or scale
    return float(last) if not is_biased and 2**-20 <= last <= 2**20 else None


def scoring_for(
    scale: float, softcap: float, is_biased: bool, has_rough_tanh: bool, *others: Any
) -> Scoring:
    """The others are its fields from `left` on."""
    unit = unit_of(scale, softcap, is_biased)
    before = _in_float32(scale / (softcap or 1.0)) if softcap or not unit else None
    capped, roughly = 1 if softcap else None, 1 if softcap and has_rough_tanh else None
    after, unit = float(softcap) if softcap and not unit else None, unit or 1.0
    factor = unit / math.log(2)
    return Scoring(_in_float32(scale), unit, factor, before, capped, roughly, after, *others)


def _in_float32(x: float) -> float:
    return math.copysign(min(abs(x), _LARGEST.value), x) if abs(x) > 1.2e-38 else 0.0


@triton.jit
def product(a, b, onto=None):
    """Accumulated in float32, and never in TF32."""
    return tl.dot(a.to(b.dtype), b, onto, input_precision="ieee")


@triton.jit
def dots_of(tile, others, rows, other_rows, DIM: tl.constexpr, OTHER_STRIDE: tl.constexpr = 1):
    """Each row of a tile times each of the others, with the same bits whichever comes first.

    A float32 product is one chain of additions, whose error grows with its length. So wide heads
    are read again from their `rows`, in parts. Cutting the tiles instead would spill registers.
    """
    if tile.dtype == tl.float32 and DIM > _LONGEST_CHAIN:
        dots = tl.zeros([tile.shape[0], others.shape[0]], tl.float32)
        for first in range(0, DIM, _CHAIN):
            columns = (first + tl.arange(0, _CHAIN))[None, :]
            own = tl.load(rows[0][:, None] + columns, rows[1][:, None] & (columns < DIM), 0.0)
            pointers = other_rows[0][:, None] + columns.to(tl.int64) * OTHER_STRIDE
            other = tl.load(pointers, other_rows[1][:, None] & (columns < DIM), 0.0)
            dots = tl.fma(product(own, tl.trans(other)), 1.0, dots)  # `+` would join the chains
    else:
        dots = product(tile, tl.trans(others))
    return dots


@triton.jit
def _rounded_product(x, multiplier):
    """A plain product could fuse with the subtraction of the peak, and then not cancel it."""
    return tl.fma(x, multiplier, 0.0)


@triton.jit
def steepness_of(scoring, slopes_batch, sequence, head):
    steepness = 0.0
    if scoring.slopes is not None:
        steepness = tl.load(scoring.slopes + sequence * slopes_batch + head)
    return steepness


@triton.jit
def logits_of(dots, scoring, steepness, behind):
    """The logits, and the scores' derivative by `scale * dots`.

    `behind` is how far each key lies before its query's diagonal.
    """
    logits, slope = dots, 1.0
    if scoring.before_cap is not None:
        logits = _rounded_product(logits, scoring.before_cap)
    if scoring.capped is not None:
        if scoring.roughly is not None:
            logits = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [logits], tl.float32, True, 1
            )
        else:
            logits = tanh(logits)
        slope = 1.0 - logits * logits
    if scoring.after_cap is not None:
        logits = _rounded_product(logits, scoring.after_cap)
    if scoring.slopes is not None:
        logits -= steepness * tl.abs(behind.to(tl.float32))
    return logits, slope


@triton.jit
def is_visible(scoring, i, j, queries, keys):
    """But for a mask. Queries `i` and keys `j` broadcast to a tile, with either first."""
    real, behind = (i < queries) & (j < keys), i + (keys - queries) - j
    if scoring.left is not None:
        real = real & (behind <= scoring.left)
    if scoring.right is not None:
        real = real & (-behind <= scoring.right)
    return real


@triton.jit
def load_mask(mask, first, first_stride, second, second_stride, real):
    """Where it is not real, it hides."""
    pointers = mask + first.to(tl.int64) * first_stride + second.to(tl.int64) * second_stride
    if pointers.dtype.element_ty.is_floating():
        values = tl.where(real, tl.load(pointers, real, 0.0).to(tl.float32), -float("inf"))
    else:
        values = tl.load(pointers, real, 0)
    return values


@triton.jit
def unread_mask(mask, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Of the type that `load_mask` gives."""
    is_float: tl.constexpr = mask.dtype.element_ty.is_floating()
    return tl.zeros([ROWS, COLUMNS], tl.float32 if is_float else tl.uint8)


@triton.jit
def shows(values):
    return values != (-float("inf") if values.dtype.is_floating() else 0)


@triton.jit
def masked(logits, values):
    if values.dtype.is_floating():
        logits += values
    return tl.where(shows(values), logits, -float("inf"))


@triton.jit
def edge_mask(scoring, i, j, queries, keys, mask, mask_query, mask_key, offset):
    """What `masked` takes for the block at `offset`, with or without a mask in memory."""
    if mask is None:
        values = is_visible(scoring, i, j, queries, keys)
    else:
        # This adds 0, unknown to the compiler. It would else prepare the mask's addresses before
        # the loop, and hold them in a hundred registers.
        i, j = i + (offset >> 31), j + (offset >> 31)
        values = load_mask(
            mask, i, mask_query, j, mask_key, is_visible(scoring, i, j, queries, keys)
        )
    return values


@triton.jit
def dropped(values, scoring, sequence, head, i, j):
    """Dropout as a function of the position, so that backward finds the same pattern."""
    if scoring.seed is not None:
        bits, _, _, _ = tl.philox(
            tl.load(scoring.seed),
            j.to(tl.uint32), i.to(tl.uint32), head.to(tl.uint32), sequence.to(tl.uint32),
        )  # fmt: skip
        kept = tl.uint_to_uniform_float(bits) >= scoring.dropout_p
        values = tl.where(kept, values * scoring.kept_scale, 0.0)
    return values


@triton.jit
def sink_logit(scoring, head):
    """A finite sink stays finite in any unit."""
    sink = tl.load(scoring.sinks + head)
    logit = sink / scoring.unit
    overflows = (tl.abs(logit) > _LARGEST) & (tl.abs(sink) < float("inf"))
    return tl.where(overflows, tl.where(sink < 0, -_LARGEST, _LARGEST), logit)
