"""The independent formula, sample calls and benchmarks of `fused_linear`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.ops.fused import FUSED_LINEAR
from kernel_loader.extensions.ops.fused.contract import fused_linear
from kernel_loader.extensions.shared.blocks import samples as blocks
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products import samples as floats
from kernel_loader.extensions.shared.products.methods import probe_sizes


def textbook(
    x: Tensor,
    weights: list[Any],
    biases: list[Tensor | None] | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    if norm:
        centered = x - x.mean(-1, keepdim=True) if norm == "layer" else x
        normed = centered / (centered.square().mean(-1, keepdim=True) + eps).sqrt()
        normed = normed if norm_weight is None else normed * norm_weight
        x = (normed if norm_bias is None else normed + norm_bias).to(x.dtype)
    product: Any = (blocks if isinstance(weights[0], QuantizedWeight) else floats).textbook
    first, *others = map(functools.partial(product, x), weights, biases or [None] * len(weights))
    first = floats.ACTIVATIONS[activation](first)
    if gated:
        return (first * others[0],)
    return (first if residual is None else first + residual, *others)


def layers(
    name: str,
    rows: tuple[int, ...],
    inputs: int,
    outputs: Sequence[int],
    formats: Sequence[str] = (),
    bias: bool | Sequence[bool] = False,
    residual: bool = False,
    **settings: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        pairs = zip(formats, outputs, strict=False)
        weights: list[Any] = [blocks.random_weight(draw, f, n, inputs) for f, n in pairs]
        weights = weights or [draw(n, inputs, std=max(inputs, 1) ** -0.5) for n in outputs]
        arguments = dict(x=draw(*rows, inputs), weights=weights, **settings)
        if bias:
            biased = zip(outputs, (True, False, True) if bias is True else bias, strict=False)
            arguments["biases"] = [draw(n) if has_bias else None for n, has_bias in biased]
        if residual:
            arguments["residual"] = draw(*rows, outputs[0])
        if settings.get("norm"):
            arguments["norm_weight"] = 1 + draw(inputs, std=0.2)
        if settings.get("norm") == "layer":
            arguments["norm_bias"] = draw(inputs, std=0.2)
        return arguments

    return Case(name, make)


def _strided(draw: Draw) -> Arguments:
    x, residual = draw(5, 3, 35).transpose(0, 1)[..., 1::2], draw(9, 3, 5).permute(1, 2, 0)
    norm = dict(norm="layer", norm_weight=draw(34, dtype=torch.float32)[::2], eps=0.1)
    return dict(x=x, weights=[draw(17, 9, std=0.2).t()], residual=residual, **norm)


def _probe(call: Call, rows: int, inputs: int, outputs: int) -> Case:
    gated, formats = "gated" in call.options, call.limit("formats")
    single = {"activation", "residual"} & {*call.options}
    count = len(formats) or len(call.limit("biased")) or (2 if gated or not single else 1)
    norm = "layer" if "norm_bias" in call.options else "rms" if "norm" in call.options else None
    activation = "silu" if "activation" in call.options else None
    activation, norm = (step or None for step in call.limit("steps") or (activation, norm))
    biased = call.limit("biased") or "biases" in call.options
    sizes = [outputs] * 2 if gated else [outputs, 9, 18][:count]
    settings: dict[str, Any] = dict(gated=gated, norm=norm, activation=activation)
    case = layers(
        "probe", (rows,), inputs, sizes, formats, biased, "residual" in call.options, **settings
    )
    absent = {name: None for name in ("norm_weight", "norm_bias") if name not in call.options}
    return replace(case, make=lambda draw: case.make(draw) | absent)


def _in_steps(weights: list[Any], **others: Any) -> Callable[[], tuple[Tensor, ...]]:
    dtype = others["x"].dtype
    plain = [w.dequantize().to(dtype) if isinstance(w, QuantizedWeight) else w for w in weights]
    return functools.partial(fused_linear, weights=plain, **others)


def _benchmarks(rows: int, format: str | None) -> list[Benchmark]:
    """The products of a small language model's layer."""
    parts: dict[str, tuple[int, list[int], dict[str, Any]]] = {
        "qkv": (576, [576, 192, 192], dict(norm="rms")),
        "gated": (576, [1536, 1536], dict(norm="rms", activation="silu", gated=True)),
        "down": (1536, [576], dict(residual=True)),
    }
    dtypes, formats = (("float32",), [format] * 3) if format else (("float32", "bfloat16"), [])
    return [
        Benchmark(
            replace(
                layers(f"{name}_{format or 'floats'}_{rows}", (rows,), n, outputs, formats, **more),
                dtypes=dtypes,
            ),
            {"eager": _in_steps},
            "decode" if rows == 1 else "prompt",
            tolerance=0.02 if format else 1e-4,
        )
        for name, (n, outputs, more) in parts.items()
    ]


_GATE: dict[str, Any] = dict(activation="silu", gated=True)
FUSED_LINEAR.samples(
    (
        layers("three", (2, 3), 40, [33, 8, 17], bias=True, norm="rms"),
        layers("gated", (9,), 70, [50, 50], bias=True, norm="layer", **_GATE),
        layers("relu_and_residual", (50,), 20, [70], bias=True, residual=True, activation="relu"),
        layers("gelu_on_a_vector", (), 150, [70], activation="gelu"),
        layers("few_outputs", (70,), 150, [3], residual=True, activation="gelu_tanh"),
        layers("three_quantized", (2,), 64, [70, 33, 96], ["q8_0"] * 3, bias=True, norm="rms"),
        layers("mixed_formats", (5,), 256, [40, 8, 8], ["q4_k", "q4_k", "q6_k"]),
        layers("gated_quantized", (35,), 64, [70, 70], ["q4_0"] * 2, norm="layer", **_GATE),
        layers("quantized_residual", (), 96, [40], ["q5_1"], residual=True, activation="gelu"),
        layers("no_rows", (2, 0), 32, [4, 4], norm="rms"),
        layers("no_inputs", (3,), 0, [4], ["q8_0"], bias=True, residual=True, norm="layer"),
        Case("strided", _strided),
    ),
    formula=textbook,
    probe=lambda call: tuple(_probe(call, *sizes) for sizes in probe_sizes(call)),
    benchmarks=[row for n in (1, 256) for f in (None, "q8_0") for row in _benchmarks(n, f)],
)
