"""torch's functions, with their arguments, run as the layers of `kernel_loader.nn` run them."""

from typing import Any, NamedTuple

from torch import Tensor

from kernel_loader import nn
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight


class _Layer(NamedTuple):
    weight: Any
    bias: Any = None
    normalized_shape: Any = None
    eps: Any = None


_layer: Any = _Layer  # it has all that their `forward` reads


def linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    return nn.Linear.forward(_layer(weight=weight, bias=bias), input)


def linear_in_blocks_too(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`F.linear` would unpack a quantized weight."""
    if isinstance(weight, QuantizedWeight):
        out: Tensor = kernel("quantized_linear")(input, weight, bias)
        return out
    return linear(input, weight, bias)


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    layer = _layer(normalized_shape=normalized_shape, weight=weight, bias=bias, eps=eps)
    return nn.LayerNorm.forward(layer, input)


def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    layer = _layer(normalized_shape=normalized_shape, weight=weight, eps=eps)
    return nn.RMSNorm.forward(layer, input)
