"""The gated activations' formulas, checks and outputs. Features: tanh and empty."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, check_dtype
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.rows import check_alike, output_like, row_features
from kernel_loader.extensions.ops.gated import GELU_AND_MUL, SILU_AND_MUL

_IDENTITY_ABOVE = 10  # gelu(x) rounds to x from here on, even in float64


@SILU_AND_MUL.reference
def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return F.silu(gate) * up


@GELU_AND_MUL.reference
def gelu_and_mul(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate) * up`, where `approximate` is `"none"` or `"tanh"`."""
    activated = F.gelu(gate, approximate=approximate)
    if gate.is_cpu:  # on some CPUs, torch overflows on the largest values and makes infinity NaN
        activated = gate.where(gate > _IDENTITY_ABOVE, activated)
    return activated * up


@SILU_AND_MUL.check
@GELU_AND_MUL.check
def _check(gate: Tensor, up: Tensor, approximate: str = "none") -> Facts:
    check_dtype("gate", gate, FLOAT_DTYPES)
    check_dtype("up", up, FLOAT_DTYPES)
    check_alike("up", up, "gate", gate)
    return Facts([*["tanh"] * (approximate == "tanh"), *row_features(gate)])


@SILU_AND_MUL.outputs("out")
@GELU_AND_MUL.outputs("out")
def _out(gate: Tensor) -> Tensor:
    return output_like(gate)
