"""Inputs and rivals that the cases and benchmarks of ops over rows share."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kernel_loader.extensions.core.checking.case import Benchmark, Case, Draw, GpuBenchmark
from kernel_loader.extensions.core.checking.rivals import eager_and_compiled

Function = Callable[..., Any]
Layout = Callable[[Draw], Tensor]
SIDE = 2048  # benchmarks run on SIDE x SIDE elements
SQUARE = f"{SIDE}x{SIDE}"
GPU_ROWS, GPU_WIDTH = 16384, 4096

# Between them they reach whole and partial vectors at every width, and several threads.
LAYOUTS: Mapping[str, Layout] = {
    "batch": lambda draw: draw(2, 5, 96),
    "odd_length": lambda draw: draw(7, 67),
    "one_short_row": lambda draw: draw(3),
    "many_rows": lambda draw: draw(301, 130),
    "long_rows": lambda draw: draw(2, 9001),
    "sliced": lambda draw: draw(3, 4, 5, 80)[:, 1:, :, 3:44].transpose(0, 2),
    "transposed": lambda draw: draw(33, 6).t(),
    "expanded": lambda draw: draw(1, 40).expand(3, 40),
    "five_dimensions": lambda draw: draw(2, 3, 2, 2, 20).transpose(0, 1),
    "no_rows": lambda draw: draw(2, 0, 8),
    "empty_rows": lambda draw: draw(3, 0),
}


def not_finite(draw: Draw) -> Tensor:
    """Rows with a NaN, each infinity, and none of them."""
    x = draw(4, 37)
    x[0, 35], x[1, 2], x[2, 17] = math.nan, math.inf, -math.inf
    return x


def benchmarks(
    op: str, case: Case, formula: Function, copies: float = 1
) -> tuple[Benchmark, Benchmark]:
    """Forward, then with backward. Forward moves as many bytes as `copies` copies of its input."""

    rivals = eager_and_compiled(formula)
    case = dataclasses.replace(case, dtypes=("float32", "bfloat16"))
    return (
        Benchmark(case, rivals, op, elements_copied=copies * SIDE * SIDE),
        Benchmark(dataclasses.replace(case, name=f"{case}_backward"), rivals, op, backward=True),
    )


def gpu_benchmarks(
    case_of: Callable[[str, int], Case],
    formula: Function,
    liger: Function | None,
    moved: tuple[float, float],
) -> list[Benchmark]:
    """Forward, with backward, and one row, whose time is the host's.

    `case_of` takes a name and a count of rows. `moved` counts the tensors of that size which
    forward, and then backward, must read or write. `liger` takes Liger's functions and the
    case's arguments, and prepares the call.
    """
    rivals = eager_and_compiled(formula)
    if liger is not None:
        rivals["liger"] = functools.partial(_with_liger, liger)
    large, small = (
        dataclasses.replace(case_of(f"{rows}x{GPU_WIDTH}", rows), dtypes=("bfloat16",))
        for rows in (GPU_ROWS, 1)
    )
    forward, both = (count / 2 * GPU_ROWS * GPU_WIDTH for count in (moved[0], sum(moved)))
    return [
        GpuBenchmark(large, rivals, "gpu", elements_copied=forward),
        GpuBenchmark(large, rivals, "gpu-backward", backward=True, elements_copied=both),
        GpuBenchmark(small, rivals, "gpu-host"),
    ]


def _with_liger(prepare: Function, **arguments: Any) -> Any:
    return prepare(importlib.import_module("liger_kernel.transformers.functional"), **arguments)
