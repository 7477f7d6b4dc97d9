"""The gated activations' independent formulas, sample calls and benchmarks."""

import functools
import math
from collections.abc import Callable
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
from kernel_loader.extensions.ops.gated import GELU_AND_MUL, SILU_AND_MUL
from kernel_loader.extensions.ops.gated.contract import silu_and_mul

_INPUTS = ("gate", "up")


def textbook_silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


def textbook_gelu_and_mul(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        odd = torch.tanh(math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate))
    else:
        odd = torch.erf(gate / math.sqrt(2))
    return 0.5 * gate * (1 + odd) * up


def gated_case(name: str, layout: Layout, **options: Any) -> Case:
    return Case(name, lambda draw: {"gate": layout(draw), "up": layout(draw), **options}, _INPUTS)


def gated_cases(prefix: str = "", layouts: bool = True, **options: Any) -> tuple[Case, ...]:
    def halves(draw: Draw) -> Arguments:
        return dict(zip(_INPUTS, draw(2, 9, 150).chunk(2, -1), strict=True)) | options

    def extreme(name: str, layout: Layout, grad: tuple[str, ...] = _INPUTS) -> Case:
        def make(draw: Draw) -> Arguments:
            gate = layout(draw)
            return {"gate": gate, "up": draw(*gate.shape), **options}

        return Case(prefix + name, make, grad, extreme=True)

    chosen = LAYOUTS if layouts else {}
    return (
        *(gated_case(prefix + name, layout, **options) for name, layout in chosen.items()),
        Case(prefix + "halves_of_one_tensor", halves, _INPUTS),
        extreme("sweep", _sweep),
        extreme("saturated", lambda draw: draw(3, 50, std=300)),
        extreme("tiny", lambda draw: draw(3, 50, std=1e-3)),
        extreme("not_finite", not_finite, grad=()),
    )


def gated_probe(call: Call) -> Case:
    options = {"approximate": "tanh"} if "tanh" in call.features else {}
    return gated_case("probe", lambda draw: draw(3, 5, 32), **options)


def benchmark_case(suffix: str = "", **options: Any) -> Case:
    return gated_case(SQUARE + suffix, lambda draw: draw(SIDE, SIDE), **options)


def _gpu_benchmarks(
    formula: Callable[..., Any], liger_name: str, **options: Any
) -> list[Benchmark]:
    def case(name: str, rows: int) -> Case:
        return gated_case(name, lambda draw: draw(rows, GPU_WIDTH), **options)

    def liger(functions: Any, gate: Tensor, up: Tensor, **_: str) -> Callable[[], Any]:
        """Its backward overwrites its inputs."""
        return functools.partial(getattr(functions, liger_name), gate.clone(), up.clone())

    return gpu_benchmarks(case, formula, liger, moved=(3, 5))


def _sweep(draw: Draw) -> Tensor:
    return torch.linspace(-15, 3, 2000, dtype=torch.float32).to(draw.dtype).to(draw.device)


def _torch_gelu_and_mul(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


SILU_AND_MUL.samples(
    gated_cases(),
    formula=textbook_silu_and_mul,
    probe=gated_probe,
    benchmarks=[
        *benchmarks("silu_and_mul", benchmark_case(), silu_and_mul, copies=1.5),
        *_gpu_benchmarks(silu_and_mul, "liger_swiglu"),
    ],
)
_TANH = benchmark_case("_tanh", approximate="tanh")
GELU_AND_MUL.samples(
    [*gated_cases(), *gated_cases("tanh_", layouts=False, approximate="tanh")],
    formula=textbook_gelu_and_mul,
    probe=gated_probe,
    benchmarks=[
        *benchmarks("gelu_and_mul", benchmark_case(), _torch_gelu_and_mul, copies=1.5),
        benchmarks("gelu_and_mul", _TANH, _torch_gelu_and_mul, copies=1.5)[0],
        *_gpu_benchmarks(_torch_gelu_and_mul, "liger_geglu", approximate="tanh"),
    ],
)
