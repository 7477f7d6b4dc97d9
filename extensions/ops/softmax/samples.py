"""The independent formula, sample calls and benchmarks of `scaled_masked_softmax`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw
from kernel_loader.extensions.core.checking.row_samples import (
    GPU_WIDTH,
    LAYOUTS,
    SIDE,
    SQUARE,
    Layout,
    benchmarks,
    gpu_benchmarks,
    not_finite,
)
from kernel_loader.extensions.ops.softmax import SOFTMAX


def textbook(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False
) -> Tensor:
    scores = x * scale
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    elif mask is not None:
        scores = (scores + mask).to(x.dtype)
    if causal:
        query, key = (torch.arange(-size, 0, device=x.device) for size in x.shape[-2:])
        scores = scores.masked_fill(key > query[:, None], -math.inf)
    has_key = (scores != -math.inf).any(-1, keepdim=True)
    return torch.where(has_key, scores, 0).softmax(-1) * has_key


def softmax_case(
    name: str,
    x: Layout | tuple[int, ...],
    mask: Layout | None = None,
    grad: Sequence[str] = ("x",),
    extreme: bool = False,
    **options: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        scores = x(draw) if callable(x) else draw(*x)
        return {"x": scores, "mask": mask(draw) if mask else None, **options}

    return Case(name, make, grad, extreme=extreme)


def _additive(draw: Draw) -> Tensor:
    mask = draw(2, 1, 9, 41).masked_fill(~draw.bools(9, 41), -math.inf)
    mask[0, 0, 3] = -math.inf
    return mask


def _finite_only(draw: Draw) -> Tensor:
    return not_finite(draw).isfinite()


_SCORES = (2, 3, 9, 41)
_BOTH = ("x", "mask")
_CASES = (
    *(softmax_case(name, layout) for name, layout in LAYOUTS.items()),
    softmax_case("negative_scale", _SCORES, scale=-2.5),
    softmax_case("zero_scale", _SCORES, scale=0.0, causal=True),
    softmax_case("causal", (2, 70, 70), causal=True, scale=0.3),
    softmax_case("causal_few_keys", (2, 9, 4), causal=True),
    softmax_case("padding", _SCORES, lambda draw: draw.bools(2, 1, 1, 41), causal=True),
    softmax_case("whole_rows_masked", _SCORES, lambda draw: draw.bools(9, 1)),
    softmax_case("transposed_mask", _SCORES, lambda draw: draw.bools(41, 9).t()),
    softmax_case("additive", _SCORES, _additive, _BOTH, scale=0.7),
    softmax_case("float32_mask", _SCORES, lambda draw: draw(3, 1, 41, dtype=torch.float32), _BOTH),
    softmax_case("mask_of_five", (2, 3, 2, 4, 20), lambda draw: draw.bools(3, 1, 4, 20)),
    softmax_case("reported_200", (1, 4, 200, 200), lambda draw: draw.bools(1, 1, 200, 200)),
    softmax_case("peaked", lambda draw: draw(5, 70, std=200), extreme=True),
    softmax_case("not_finite", not_finite, grad=(), extreme=True),
    softmax_case("not_finite_causal", not_finite, grad=(), extreme=True, causal=True),
    softmax_case("not_finite_but_masked", not_finite, _finite_only, extreme=True),
)


def probe(call: Call) -> Case:
    def mask(draw: Draw) -> Tensor:
        return draw(2, 1, 9, 41) if "float_mask" in call.features else draw.bools(2, 1, 9, 41)

    choices = {"mask": mask, "scale": 0.37, "causal": True}
    options: Arguments = {name: choices[name] for name in call.options}
    grad = _BOTH if "mask_grad" in call.features else ("x",)
    return softmax_case("probe", _SCORES, grad=grad, **options)


def _torch(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (x * scale).masked_fill(~mask, -math.inf).softmax(-1)


def _torch_causal(x: Tensor, mask: None, scale: float, causal: bool) -> Tensor:
    query, key = (torch.arange(-size, 0, device=x.device) for size in x.shape[-2:])
    return (x * scale).masked_fill(key > query[:, None], -math.inf).softmax(-1)


def _gpu_case(name: str, rows: int) -> Case:
    queries = min(rows, GPU_WIDTH)
    return softmax_case(name, (rows // queries, queries, GPU_WIDTH), scale=0.125, causal=True)


_TIMED = softmax_case(SQUARE, (SIDE, SIDE), lambda draw: draw.bools(1, SIDE), scale=0.125)
SOFTMAX.samples(
    _CASES,
    formula=textbook,
    probe=probe,
    benchmarks=[
        *benchmarks("scaled_masked_softmax", _TIMED, _torch),
        # Hidden scores need not be read. Liger's softmax takes no scale or mask.
        *gpu_benchmarks(_gpu_case, _torch_causal, None, moved=(1.5, 3)),
    ],
)
