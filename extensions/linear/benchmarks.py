"""The benchmark rows of `linear`: a small language model's up-projection."""

from dataclasses import replace

import torch
from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.linear.cases import layer
from kernel_loader.extensions.rivals import eager_only

_INPUTS, _OUTPUTS = 576, 1536


def _torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def _row(rows: int, backward: bool = False) -> Benchmark:
    name = f"{rows}x{_INPUTS}x{_OUTPUTS}" + ("_backward" if backward else "")
    case = replace(layer(name, (rows,), _INPUTS, _OUTPUTS), dtypes=("float32", "bfloat16"))
    flops = (6 if backward else 2) * rows * _INPUTS * _OUTPUTS
    return Benchmark(case, eager_only(_torch), "linear", backward, flops)


BENCHMARKS = (_row(1), _row(64), _row(2048), _row(512, backward=True))
