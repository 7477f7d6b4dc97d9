"""The independent formula, sample calls and benchmarks of `linear`."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.core.checking.rivals import eager_only
from kernel_loader.extensions.ops.linear import LINEAR
from kernel_loader.extensions.shared.products.host import onednn_problem
from kernel_loader.extensions.shared.products.samples import GRAD, layer, textbook
from kernel_loader.op_builder.isa import architecture


def _strided(draw: Draw) -> Arguments:
    x = draw(5, 3, 35).transpose(0, 1)[..., 1::2]
    return dict(x=x, weight=draw(9, 40)[:, 3:20], bias=draw(18)[::2])


def _transposed_and_expanded(draw: Draw) -> Arguments:
    return dict(x=draw(12, 7).t(), weight=draw(12, 9).t(), bias=draw(1).expand(9))


def _transposed(draw: Draw) -> Arguments:
    return dict(x=draw(2, 270), weight=draw(270, 150, std=0.06).t(), bias=draw(150))


def _probe(call: Call) -> Case:
    return layer("probe", (2, 3), 8, 8, bias="bias" in call.options)


def _torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _up_projection(rows: int, backward: bool = False) -> Benchmark:
    """As in a small language model."""
    inputs, outputs = 576, 1536
    name = f"{rows}x{inputs}x{outputs}" + ("_backward" if backward else "")
    case = replace(layer(name, (rows,), inputs, outputs), dtypes=("float32", "bfloat16"))
    flops = (6 if backward else 2) * rows * inputs * outputs
    return Benchmark(case, eager_only(_torch), "linear", backward, flops)


def _streaming(rows: int, transposed: bool = False) -> Benchmark:
    """A weight too large for the cache, as a language model's head."""
    inputs, outputs, distinct = 2048, 1 << 16, 512  # drawing them all would take longer than timing

    def make(draw: Draw) -> Arguments:
        weight = draw(distinct, inputs, std=inputs**-0.5)
        times = outputs // distinct
        weight = weight.t().repeat(1, times).t() if transposed else weight.repeat(times, 1)
        return dict(x=draw(rows, inputs), weight=weight, bias=None)

    case = Case(f"{rows}x{inputs}x{outputs}" + "_transposed" * transposed, make)
    size = inputs * outputs
    return Benchmark(
        case, eager_only(_torch), "streaming", flops=2 * rows * size, elements_read=size
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def _large(rows: int, inputs: int, outputs: int) -> Benchmark:
    case = layer(f"{rows}x{inputs}x{outputs}", (rows,), inputs, outputs)
    rivals = eager_only(_torch)
    if architecture() == "x86_64" and not onednn_problem():
        rivals["onednn"] = eager_only(_onednn)["eager"]
    return Benchmark(case, rivals, "large", flops=2 * rows * inputs * outputs)


LINEAR.samples(
    (
        layer("batch", (2, 17), 40, 33),
        layer("no_bias", (9,), 24, 16, bias=False),
        layer("vector", (), 19, 5),
        layer("few_rows", (3,), 150, 70),
        layer("some_rows", (9,), 270, 100),
        layer("few_outputs", (70,), 200, 2),
        Case("transposed", _transposed, GRAD),
        layer("no_rows", (2, 0), 8, 4),
        layer("no_inputs", (3,), 0, 4),
        Case("strided", _strided, GRAD),
        Case("transposed_and_expanded", _transposed_and_expanded, GRAD),
    ),
    formula=textbook,
    probe=_probe,
    benchmarks=[
        *map(_up_projection, (1, 64, 2048)),
        _up_projection(512, backward=True),
        *map(_streaming, (1, 2, 4, 8, 16, 32, 64)),
        _streaming(1, transposed=True),
        *(_large(*sizes) for sizes in ((256, 2048, 2048), (1024, 4096, 1024), (2560, 384, 384))),
    ],
)
