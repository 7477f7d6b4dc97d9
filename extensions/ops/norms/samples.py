"""The norms' independent formulas, sample calls and benchmarks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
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
from kernel_loader.extensions.ops.norms import ADD_RMS_NORM, LAYER_NORM, RMS_NORM


def textbook_rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """As models write it: float16 could hold neither the squares nor eps."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if weight is None else (normed * weight).to(x.dtype)


def textbook_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    normed = textbook_rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return normed if bias is None else (normed + bias).to(x.dtype)


def textbook_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return textbook_rms_norm(total, weight, eps), total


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


def norm_probe(inputs: Sequence[str], call: Call) -> Case:
    tensors = [*inputs, *(name for name in ("weight", "bias") if name in call.options)]
    other = torch.bfloat16 if call.dtype == "float32" else torch.float32
    dtype = other if "mixed_dtypes" in call.features else None
    options: Arguments = {"eps": 0.3} if "eps" in call.options else {}
    return norm_case("probe", tensors, lambda draw: draw(3, 5, 32) + 0.5, dtype, **options)


def _benchmarks(
    op: str, tensors: Sequence[str], formula: Callable[..., Any], eps: float
) -> list[Benchmark]:
    def gpu_case(name: str, rows: int) -> Case:
        return norm_case(name, tensors, lambda draw: draw(rows, GPU_WIDTH))

    def liger(functions: Any, **given: Tensor) -> Callable[[], Any]:
        name = "fused_add_rms_norm" if "residual" in tensors else op
        arguments = (given[tensor] for tensor in tensors)
        return functools.partial(getattr(functions, f"liger_{name}"), *arguments, eps)

    moved = (4, 4) if "residual" in tensors else (2, 3)
    square = norm_case(SQUARE, tensors, lambda draw: draw(SIDE, SIDE))
    on_a_cpu = benchmarks(op, square, formula, copies=moved[0] / 2)
    return [*on_a_cpu, *gpu_benchmarks(gpu_case, formula, liger, moved)]


def _torch_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _torch_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _torch_rms_norm(total, weight), total


LAYER_NORM.samples(
    [*norm_cases("x", "weight", "bias"), norm_case("bias_only", ("x", "bias"), LAYOUTS["batch"])],
    formula=textbook_layer_norm,
    probe=functools.partial(norm_probe, ["x"]),
    benchmarks=_benchmarks("layer_norm", ("x", "weight", "bias"), _torch_layer_norm, 1e-5),
)
RMS_NORM.samples(
    norm_cases("x", "weight"),
    formula=textbook_rms_norm,
    probe=functools.partial(norm_probe, ["x"]),
    benchmarks=_benchmarks("rms_norm", ("x", "weight"), _torch_rms_norm, 1e-6),
)
ADD_RMS_NORM.samples(
    norm_cases("x", "residual", "weight"),
    formula=textbook_add_rms_norm,
    probe=functools.partial(norm_probe, ["x", "residual"]),
    benchmarks=_benchmarks("add_rms_norm", ("x", "residual", "weight"), _torch_add_rms_norm, 1e-6),
)
