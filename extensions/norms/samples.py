"""The cases and benchmark inputs of a norm, given which of its tensor arguments it has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw
from kernel_loader.extensions.rowwise.samples import LAYOUTS, SIDE, SQUARE, Layout, not_finite


def textbook_rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """As models write it: float16 could hold neither the squares nor eps."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if weight is None else (normed * weight).to(x.dtype)


def norm_case(
    name: str,
    tensors: Sequence[str],
    layout: Layout,
    parameter_dtype: torch.dtype | None = None,
    extreme: bool = False,
    backward: bool = True,
    **options: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        made = {key: layout(draw) for key in ("x", "residual") if key in tensors}
        length = made["x"].shape[-1]
        for key in ("weight", "bias"):
            if key in tensors:
                made[key] = draw(length, dtype=parameter_dtype)
        return made | options

    return Case(name, make, tensors if backward else (), extreme=extreme)


def norm_cases(*tensors: str) -> tuple[Case, ...]:
    inputs = [name for name in tensors if name in ("x", "residual")]
    small = LAYOUTS["odd_length"]
    return (
        *(norm_case(name, tensors, layout) for name, layout in LAYOUTS.items()),
        norm_case("no_parameters", inputs, small, eps=0.3),
        norm_case("float32_parameters", tensors, small, torch.float32),
        norm_case("large", tensors, lambda draw: draw(3, 70, std=4000), extreme=True),
        norm_case("large_mean", tensors, lambda draw: draw(3, 333) + 1000, extreme=True),
        norm_case("not_finite", tensors, not_finite, extreme=True, backward=False),
    )


def norm_probe(call: Call, *inputs: str) -> Case:
    tensors = [*inputs, *(name for name in ("weight", "bias") if name in call.options)]
    other = torch.bfloat16 if call.dtype == "float32" else torch.float32
    dtype = other if "mixed_dtypes" in call.features else None
    options: Arguments = {"eps": 0.3} if "eps" in call.options else {}
    return norm_case("probe", tensors, lambda draw: draw(3, 5, 32) + 0.5, dtype, **options)


def benchmark_case(*tensors: str) -> Case:
    return norm_case(SQUARE, tensors, lambda draw: draw(SIDE, SIDE))
