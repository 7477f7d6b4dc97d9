"""The formula, checks, launches and gradient of `quantized_linear`."""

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
