"""The formula, checks, launches and gradient of `quantized_linear`.

The CPU kernel gives each 32 values of x a scale, and leaves a row's few large values unrounded so
that their neighbours keep their precision. A row's result does not depend on its batch. Backward
uses the exact weights. No other backend rounds x.
"""

from typing import Annotated, Any

from torch import Tensor

from kernel_loader.extensions.core.arguments import size_class
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.ops.quantized import QUANTIZED_LINEAR
from kernel_loader.extensions.runtime.launcher import only_passes_on
from kernel_loader.extensions.shared.blocks.formats import Name
from kernel_loader.extensions.shared.blocks.product import check_blocks, unpacked_product
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products.checks import block_limits, kernel_limits


def quantized(name: str, value: Any) -> QuantizedWeight:
    if not isinstance(value, QuantizedWeight):
        raise TypeError(f"{name} must be a QuantizedWeight, not {type(value).__name__}")
    return value._bare()


@QUANTIZED_LINEAR.reference
def quantized_linear(
    x: Tensor, weight: Annotated[QuantizedWeight, quantized], bias: Tensor | None = None
) -> Tensor:
    """`linear` with a `QuantizedWeight`, which gets no gradient.

    The `_cpu` kernel rounds `x` to 8 bits. On inputs of unit variance, that costs under 1% of the
    result's norm. A NaN or an infinity in a row of `x` makes that row NaN.

    On a GPU with several rows in float16, a weight over 65,504 is infinite. With one row in
    bfloat16, an input over 4e12 gives NaN, and one under 1e-19 loses precision.
    """
    return unpacked_product(x, weight, bias)


@QUANTIZED_LINEAR.check
def _check(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Facts:
    check_blocks(x, weight, bias)
    limits = {"formats": weight.format, **kernel_limits(x, [weight]), **block_limits(x)}
    return Facts(size=size_class(x.numel()), limits=limits)


@QUANTIZED_LINEAR.steps
@only_passes_on
def _multiply(kernels: Any, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Any:
    format, outputs, inputs, _ = weight._plan_key
    return kernels.forward(x, weight._packed, bias, format, outputs, inputs)[0]


@QUANTIZED_LINEAR.outputs("out")
def _out(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: Name, outputs: int, inputs: int
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


@QUANTIZED_LINEAR.outputs("grad_x", of="backward")
def _grad_x(grad_out: Tensor, packed: Tensor, format: Name, inputs: int) -> Tensor:
    return grad_out.new_empty((*grad_out.shape[:-1], inputs))


@QUANTIZED_LINEAR.gradient
def _gradient(
    kernels: Any,
    grad_out: Tensor,
    packed: Tensor,
    format: Name,
    inputs: int,
    wants_x: bool,
    wants_bias: bool,
) -> dict[str, Tensor]:
    """That of the exact product: the rounding of x has no useful derivative."""
    found = {"bias": grad_out[None].flatten(0, -2).sum(0)} if wants_bias else {}
    if wants_x:
        (found["x"],) = kernels.backward(grad_out, packed, format, inputs)
    return found
