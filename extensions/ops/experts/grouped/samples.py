"""The independent formula, sample calls and benchmarks of `grouped_linear`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.ops.experts import GROUPED_LINEAR
from kernel_loader.extensions.ops.experts.grouped.contract import grouped_linear
from kernel_loader.extensions.shared.blocks import samples as blocks
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products import samples as floats
from kernel_loader.extensions.shared.products.methods import probe_counts


def textbook(
    x: Tensor,
    weight: Any,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    product: Any = floats.textbook
    if isinstance(weight, QuantizedWeight):
        stack = weight.to_gguf().unflatten(0, (len(offsets) - 1, -1))
        product, weight = blocks.textbook, [weight.from_gguf(m, weight.format) for m in stack]
    sums = torch.cat(
        [
            product(x[start:end], weight[i], None if bias is None else bias[i])
            for i, (start, end) in enumerate(itertools.pairwise(map(int, offsets)))
        ]
    )
    sums = torch.cat([sums, sums.new_zeros(len(x) - len(sums), sums.shape[1])])
    activate, half = floats.ACTIVATIONS[activation], sums.shape[1] // 2
    return activate(sums[:, :half]) * sums[:, half:] if gated else activate(sums)


def experts(
    name: str,
    counts: Sequence[int],
    inputs: int,
    outputs: int,
    format: str | None = None,
    bias: bool = False,
    spare: int = 0,
    **settings: Any,
) -> Case:
    """`counts` are the rows of each expert, and `spare` those of none."""

    def make(draw: Draw) -> Arguments:
        weight: Any
        if format:
            weight = blocks.random_weight(draw, format, len(counts) * outputs, inputs)
        else:
            weight = draw(len(counts), outputs, inputs, std=max(inputs, 1) ** -0.5)
        offsets = torch.tensor([0, *itertools.accumulate(counts)], device=draw.device)
        arguments = dict(
            x=draw(sum(counts) + spare, inputs), weight=weight, offsets=offsets, **settings
        )
        return arguments | ({"bias": draw(len(counts), outputs)} if bias else {})

    return Case(name, make, ["x", *["weight"] * (not format), *["bias"] * bias])


def _strided(draw: Draw) -> Arguments:
    offsets = torch.tensor([0, 0, 2, 2, 2, 2, 7], dtype=torch.int32, device=draw.device)[::2]
    weight, bias = draw(3, 19, 22, std=0.2).mT, draw(22, 3).t()
    return dict(x=draw(19, 7).t(), weight=weight, offsets=offsets, bias=bias, gated=True)


def _probe(call: Call) -> tuple[Case, ...]:
    format = next(iter(call.limit("formats")), None)
    settings: dict[str, Any] = dict(bias="bias" in call.options, gated="gated" in call.options)
    (activation,) = call.limit("steps") or ("silu" * ("activation" in call.options),)
    (inputs,) = call.limit("inputs") or (256,)
    settings["activation"] = activation or None
    return tuple(experts("probe", n, inputs, 64, format, **settings) for n in probe_counts(call))


def _one_by_one(weight: Any, **others: Any) -> Callable[[], Tensor]:
    if isinstance(weight, QuantizedWeight):
        values = weight.dequantize().to(others["x"].dtype)
        weight = values.unflatten(0, (len(others["offsets"]) - 1, -1))
    return functools.partial(grouped_linear, weight=weight, **others)


def _benchmarks(counts: list[int], group: str, format: str | None) -> list[Benchmark]:
    """The two products of a layer with small experts."""
    parts: dict[str, tuple[int, int, dict[str, Any]]] = {
        "gated": (1024, 1024, _GATE),
        "down": (512, 1024, {}),
    }
    return [
        Benchmark(
            replace(
                experts(f"{name}_{format or 'floats'}_{group}", counts, n, outputs, format, **more),
                dtypes=("float32",) if format else ("float32", "bfloat16"),
            ),
            {"eager": _one_by_one},
            group,
            tolerance=0.02 if format else 1e-4,
        )
        for name, (n, outputs, more) in parts.items()
    ]


_GATE: dict[str, Any] = dict(activation="silu", gated=True)
_ROWS = {"decode": [1, 0] * 8, "prompt": [16, 40, 64, 136] * 4}
GROUPED_LINEAR.samples(
    (
        experts("plain", [3, 0, 1, 40, 0], 37, 21, bias=True, spare=2),
        experts("gated", [1, 1, 0, 2], 70, 100, **_GATE),
        experts("long_run", [390, 3], 9, 5, activation="relu"),
        experts("quantized", [0, 2, 35, 1], 64, 96, "q8_0", bias=True, activation="gelu"),
        experts("gated_quantized", [1, 0, 5], 32, 192, "q4_0", bias=True, spare=1, **_GATE),
        experts("no_rows", [0, 0], 8, 4, bias=True),
        experts("all_spare", [0], 8, 4, spare=3),
        experts("no_inputs", [2, 1], 0, 32, "q8_0", bias=True),
        Case("strided", _strided, ["x", "weight", "bias"]),
    ),
    formula=textbook,
    probe=_probe,
    benchmarks=[
        row
        for group, counts in _ROWS.items()
        for format in (None, "q8_0")
        for row in _benchmarks(counts, group, format)
    ],
)
