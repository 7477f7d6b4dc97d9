# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The losses' Triton kernels.

A score is a logit times `factor`, and with a `cap` it is `cap * tanh` of that. `Softmax` has each
row's largest score and its sum of exponentials. With `classes`, the later columns are padding.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton import tiles
from kernel_loader.extensions.shared.triton.functions import tanh

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _scores(logits, factor, cap):
    """And their slopes, but for a constant factor."""
    slopes = 1.0
    if factor is not None:
        logits *= factor
    if cap is not None:
        bounded = tanh(logits)
        logits, slopes = cap * bounded, (1.0 - bounded) * (1.0 + bounded)
    return logits, slopes


@triton.jit
def _exp(x):
    """Cheaper than `tl.exp`, which takes care of results too small to matter here."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _targets(Target, row, height, ignore_index):
    """And whether each counts."""
    target = tl.load(Target + row, row < height, 0).to(tl.int64)
    return target, (row < height) & (target != ignore_index)


@triton.jit(do_not_specialize=["ignore_index"])
def row_losses(
    Losses, Softmax, Logits, Target, sizes, strides, classes, ignore_index, smoothing, factor, cap,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    count = width if classes is None else tiles.decoded(classes, 1)
    row = tiles.rows_at(tl.program_id(0), height, ROWS)
    target, counted = _targets(Target, row, height, ignore_index)
    known = (target >= 0) & (target < count)
    tl.device_assert(known | ~counted, "target holds an index that is out of range")
    chosen = tiles.load_float(Logits, strides, sizes, row, target, counted & known, UNIT)

    peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
    shift = tl.zeros((ROWS, 1), tl.float32)  # the peak, once it is finite
    total, below = shift, shift  # the sums of exp(score - shift) and of shift - score
    for start in range(0, width, BLOCK):
        column = tiles.columns_from(start, BLOCK)
        read = counted & (column < width)
        logits = tiles.load_float(Logits, strides, sizes, row, column, read, UNIT)
        scores = tl.where(column < count, _scores(logits, factor, cap)[0], -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        new_shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        total = total * _exp(peak - new_shift) + tiles.row_sum(_exp(scores - new_shift))
        if smoothing is not None:
            gaps = tl.where(column < count, new_shift - scores, 0.0)
            below += start * (new_shift - shift) + tiles.row_sum(gaps)
        peak, shift = new_peak, new_shift

    log_total = tl.log(total)
    loss = log_total + (shift - _scores(chosen, factor, cap)[0])
    if smoothing is not None:
        loss = (1.0 - smoothing) * loss + smoothing * (log_total + below / count)
    loss = tl.where(counted, tl.where(known, loss, float("nan")), 0.0)
    tl.store(Losses + row, loss, row < height)
    tiles.store(Softmax, 2, row, 0, shift, row < height)
    tiles.store(Softmax, 2, row, 1, tl.where(known, total, float("nan")), row < height)


@triton.jit(do_not_specialize=["ignore_index", "scale_step"])
def logit_gradients(
    Grad, Scales, scale_step, logit_scale,
    Softmax, Logits, Target, sizes, strides, classes, ignore_index, smoothing, factor, cap,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """`Scales` has the gradient of each row's loss. `Grad` may be `Logits`."""
    height, width = tiles.extent(sizes, UNIT)
    count = width if classes is None else tiles.decoded(classes, 1)
    down, start = tiles.place(width, BLOCK, SPLIT)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    target, counted = _targets(Target, row, height, ignore_index)
    shift, total = (
        tiles.of_row(Softmax, 2, row, 0, height),
        tiles.of_row(Softmax, 2, row, 1, height),
    )
    scale = tl.load(Scales + row.to(tl.int64) * scale_step, row < height, 0.0) * logit_scale

    logits = tiles.load_float(Logits, strides, sizes, row, column, counted & (column < width), UNIT)
    scores, slopes = _scores(logits, factor, cap)
    grad, wanted = _exp(scores - shift) * (1.0 / total), 1.0
    if smoothing is not None:
        grad, wanted = grad - smoothing / count, 1.0 - smoothing
    grad = tl.where(column == target.to(width.dtype), grad - wanted, grad) * scale * slopes
    grad = tl.where(counted, grad, 0.0)
    tiles.store(Grad, width, row, column, grad, (row < height) & (column < width))


@triton.jit(do_not_specialize=["ignore_index"])
def reduced(Out, Values, Target, coded_values, coded_targets, ignore_index, BLOCK: tl.constexpr):
    """The sum of the values; with `Target`, over the number of rows that count. One program."""
    values, index = tiles.decoded(coded_values, 1), tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, values, BLOCK):
        sums += tl.load(Values + start + index, start + index < values, 0.0)
    total = tl.sum(sums)
    if Target is not None:
        targets, counts = tiles.decoded(coded_targets, 1), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, targets, BLOCK):
            counts += _targets(Target, start + index, targets, ignore_index)[1].to(tl.int32)
        total = tl.div_rn(total, tl.sum(counts.to(tl.int64)).to(tl.float32))
    tl.store(Out, total)
