# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels that `launches.py` starts."""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.products.reading import values_of
from kernel_loader.extensions.shared.triton.products.tile import multiply_tile
from kernel_loader.extensions.shared.triton.tiles import decoded


@triton.jit
def multiply(
    X, coded_tokens, Gain, eps, Residual,
    W, Bias, Out, coded_outputs,
    W2, Bias2, Out2, coded_outputs_2,
    W3, Bias3, Out3, coded_outputs_3,
    LAYOUT: tl.constexpr, LAYOUT_2: tl.constexpr, LAYOUT_3: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Each tile of the first weight has a program, then those of the others.

    A second weight with no output is gated. A layout is None if it equals the first.
    """
    tile, token, tokens, outputs = tl.program_id(0), 0, 1, decoded(coded_outputs, 1)
    if coded_tokens is not None:
        tokens = decoded(coded_tokens, 1)
        if ROWS == 1:  # neighbours read the same weights, so most find them in the cache
            tile, token = tile // tokens, (tile % tokens).to(tl.int64)
    X += token * LAYOUT.inputs
    if Residual is not None:
        Residual += token * outputs
    if Out2 is None:
        multiply_tile(
            X, tokens, Gain, eps, W, W2, Bias, Bias2, True, Residual, Out + token * outputs,
            tile, outputs, LAYOUT, ACTIVATION, ROWS, TILE, STEP, PARTS,
        )  # fmt: skip
    else:
        second, outputs_2 = tl.cdiv(outputs, TILE), decoded(coded_outputs_2, 1)
        third = second + tl.cdiv(outputs_2, TILE)
        which = (tile >= second).to(tl.int32) + (tile >= third).to(tl.int32)
        own_tile = tile - _picked(which, 0, second, third)
        count = _picked(which, outputs, outputs_2, decoded(coded_outputs_3, 1))
        Own = _pointer(which, W, W2, W3, W)
        OwnOut = _pointer(which, Out, Out2, Out3, Out) + token * count
        OwnBias = None
        if Bias is not None or Bias2 is not None or Bias3 is not None:
            OwnBias = _pointer(which, Bias, Bias2, Bias3, Out)
        has_bias = _picked(which, Bias is not None, Bias2 is not None, Bias3 is not None)
        kind = _picked(which, 0, 0 if LAYOUT_2 is None else 1, 0 if LAYOUT_3 is None else 2)
        for KIND in tl.static_range(3):
            _if_layout(
                kind == KIND, X, tokens, Gain, eps, Own, OwnBias, has_bias, OwnOut, own_tile,
                count, LAYOUT if KIND == 0 else LAYOUT_2 if KIND == 1 else LAYOUT_3,
                ROWS, TILE, STEP, PARTS,
            )  # fmt: skip


@triton.jit
def _if_layout(
    is_own, X, tokens, Gain, eps, W, Bias, has_bias, Out, tile, outputs, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    if LAYOUT is not None:  # noqa: SIM102 - the first test is the compiler's
        if is_own:
            multiply_tile(
                X, tokens, Gain, eps, W, None, Bias, None, has_bias, None, Out, tile, outputs,
                LAYOUT, None, ROWS, TILE, STEP, PARTS,
            )  # fmt: skip


@triton.jit
def _picked(which, first, second, third):
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@triton.jit
def _pointer(which, First, Second, Third, Spare):
    return _picked(
        which,
        Spare if First is None else First,
        Spare if Second is None else Second,
        Spare if Third is None else Third,
    )


@triton.jit
def unpack(
    Out, W, Ids, coded_rows, coded_height, coded_first, coded_width,
    LAYOUT: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Out is (height, width), from the column `first` on. Its rows are `Ids`, or else the first."""
    height, width = decoded(coded_height, 1), decoded(coded_width, 32)
    across = tl.cdiv(width, STEP)
    own = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    rows = own
    if Ids is not None:
        rows = tl.load(Ids + own, own < height, 0).to(tl.int64)
    is_row = (rows >= 0) & (rows < decoded(coded_rows, 1))
    if Ids is not None:
        tl.device_assert(is_row, "ids holds an index that is out of range")

    GROUPS: tl.constexpr = STEP // LAYOUT.group
    places = tl.program_id(0) % across * GROUPS + tl.arange(0, GROUPS)[None, :]
    real = (own < height) & (places < width // LAYOUT.group)
    groups, Rows = decoded(coded_first, 32) // LAYOUT.group + places, W + rows * LAYOUT.stride
    is_later = (groups >= LAYOUT.width // LAYOUT.group).to(tl.int32)
    starts = (groups - is_later * (LAYOUT.width // LAYOUT.group)) * LAYOUT.group
    within = tl.arange(0, LAYOUT.group)[None, None, :]
    codes = tl.load((Rows + starts)[:, :, None] + within, (real & is_row)[:, :, None], 0)
    if LAYOUT.low_bits == 4:
        codes = codes >> (is_later * 4).to(tl.uint8)[:, :, None] & 15
    values = values_of(codes, Rows, groups, real & is_row, LAYOUT, tl.float32)
    Starts = Out + own * width + places * LAYOUT.group
    tl.store(Starts[:, :, None] + within, values.to(Out.dtype.element_ty), real[:, :, None])
