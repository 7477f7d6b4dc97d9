"""The checks of a product's operands."""

from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, check_dtype
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.shared.products.host import product_size, shape_traits


def check_projection(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The operands of `x @ weight.T + bias`. `name` is that of x."""
    check_dtype(name, x, FLOAT_DTYPES)
    check_dtype("weight", weight, (x.dtype,))
    shape = weight.shape
    if len(shape) != 2:
        raise ValueError(f"weight has shape {tuple(shape)}; it must be (outputs, inputs)")
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; its last size must be {shape[1]}, "
            f"because weight has shape {tuple(shape)}"
        )
    if bias is not None:
        check_dtype("bias", bias, (x.dtype,))
        if bias.shape != (shape[0],):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({shape[0]},)")


def product_facts(x: Tensor, weight: Tensor) -> Facts:
    if is_compiling():
        return Facts(size=None)
    rows, (outputs, inputs) = x.numel() // (x.shape[-1] or 1), weight.shape
    traits = shape_traits(rows, outputs, inputs, is_transposed=weight.stride(1) != 1)
    return Facts(size=product_size(rows, weight.numel()), limits={"shapes": traits})
