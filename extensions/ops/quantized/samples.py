"""The formula, sample calls and benchmarks of the ops on quantized weights."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
    GpuBenchmark,
)
from kernel_loader.extensions.ops.quantized import QUANTIZED_EMBEDDING, QUANTIZED_LINEAR
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.samples import random_weight, textbook
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products.methods import probe_sizes

GRAD = ("x", "bias")


def layer(
    name: str, format: str, rows: tuple[int, ...], inputs: int, outputs: int, bias: bool = True
) -> Case:
    def make(draw: Draw) -> Arguments:
        weight = random_weight(draw, format, outputs, inputs)
        return dict(x=draw(*rows, inputs), weight=weight, bias=draw(outputs) if bias else None)

    return Case(name, make, GRAD)


def _strided(draw: Draw) -> Arguments:
    x = draw(5, 3, 129).transpose(0, 1)[..., 1::2]
    return dict(x=x, weight=random_weight(draw, "q8_0", 9, 64), bias=draw(18)[::2])


def _odd_rows(draw: Draw) -> Arguments:
    x = draw(4, 64)
    x[0], x[1, :32], x[2, 40] = 0, 0, torch.nan
    return dict(x=x, weight=random_weight(draw, "q4_0", 40, 64), bias=None)


def _probe(call: Call) -> tuple[Case, ...]:
    (format,) = call.limit("formats")
    return tuple(
        layer("probe", format, (rows,), inputs, outputs, bias="bias" in call.options)
        for rows, inputs, outputs in probe_sizes(call)
    )


def _torch(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[], Tensor]:
    return functools.partial(F.linear, x, weight.dequantize().to(x.dtype), bias)


def _our_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[], Tensor]:
    (ours,) = (each for each in builtin_ops()["linear"]._extensions if each.name == "linear_cpu")
    return functools.partial(ours().load(), x, weight.dequantize().to(x.dtype), bias)


def _benchmark(format: str, rows: int, inputs: int, outputs: int) -> Benchmark:
    case = layer(f"{format}_{rows}x{inputs}x{outputs}", format, (rows,), inputs, outputs, False)
    floats = outputs * inputs // FORMATS[format].values * FORMATS[format].size / 4
    return Benchmark(
        replace(case, dtypes=("float32",)),
        {"eager": _torch, "linear_cpu": _our_linear},
        "decode" if rows == 1 else "prompt",
        elements_read=floats if rows == 1 else None,
        tolerance=0.01,
    )


def _on_a_gpu(format: str, rows: int) -> Benchmark:
    """Large enough that the host's time does not hide the kernel's."""
    case = layer(f"{format}_{rows}x4096x57344", format, (rows,), 4096, 57344, bias=False)
    return GpuBenchmark(
        replace(case, dtypes=("bfloat16",)), {"eager": _torch}, "gpu", tolerance=0.01
    )


_TIMED = ("q8_0", "q4_0", "q4_k", "q6_k")
QUANTIZED_LINEAR.samples(
    (
        *(layer(format, format, (2, 5), 512, 70) for format in FORMATS),
        *(replace(layer(f"{f}_vector", f, (), 256, 170), grad=()) for f in FORMATS),
        layer("no_bias", "q8_0", (3,), 96, 32, bias=False),
        layer("no_rows", "q4_0", (2, 0), 32, 4),
        layer("no_inputs", "q4_k", (3,), 0, 4),
        layer("no_outputs", "q8_0", (3,), 32, 0),
        Case("strided", _strided, GRAD),
        Case("zeros_and_nan", _odd_rows, extreme=True),
    ),
    formula=textbook,
    probe=_probe,
    benchmarks=[
        *(_benchmark(format, 1, 2048, 1 << 17) for format in _TIMED),  # a language model's head
        *(_benchmark(format, 256, 2048, 2048) for format in _TIMED),
        *(_on_a_gpu(format, rows) for format in _TIMED for rows in (1, 8, 2048)),
    ],
)


def _rows_of(ids: Tensor, weight: QuantizedWeight) -> Tensor:
    return weight.dequantize().to(ids.device)[ids.long()]


def _lookup(name: str, format: str, shape: tuple[int, ...], width: int = 256) -> Case:
    def make(draw: Draw) -> Arguments:
        ids = draw.integers(0, 70, *shape, 2)[..., 0].to(torch.int32 if shape else torch.int64)
        return dict(ids=ids, weight=random_weight(draw, format, 70, width))

    return Case(name, make, dtypes=("float32",))


QUANTIZED_EMBEDDING.samples(
    (
        *(_lookup(format, format, (3, 9)) for format in FORMATS),
        _lookup("one_id", "q8_0", (), 32),
        _lookup("no_ids", "q4_0", (2, 0)),
    ),
    formula=_rows_of,
    probe=lambda call: _lookup("probe", call.limit("formats")[0], (5,), *call.limit("inputs")),
    benchmarks=[Benchmark(_lookup(f"{n}_ids", "q8_0", (n,), 2048)) for n in (1, 256)],
)
