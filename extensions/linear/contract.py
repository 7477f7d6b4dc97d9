"""The signature and checks of `linear`."""

from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.arguments import FLOAT_DTYPES, check_dtype, check_tensors, dtype_name
from kernel_loader.extensions.autocast import autocast_dtype, lowered
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.linear.host import product_size


def bind(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Bound:
    device, index, features = check_tensors(("x", "weight", "bias?"), x, weight, bias)
    x, weight, bias = checked_projection("x", device, x, weight, bias)
    size = None
    if not is_compiling():
        size = product_size(x.numel() // (x.shape[-1] or 1), weight.numel())
    if bias is None:
        return Call(device, index, dtype_name(x), tuple(features), size=size), (x, weight), {}
    call = Call(device, index, dtype_name(x), tuple(features), ("bias",), size=size)
    return call, (x, weight), {"bias": bias}


def checked_projection(
    name: str, device: str, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of `x @ weight.T + bias`, cast as autocast casts them. `name` is that of x."""
    if (dtype := autocast_dtype(device)) is not None:
        x, weight = lowered(x, dtype), lowered(weight, dtype)
        bias = None if bias is None else lowered(bias, dtype)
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
    return x, weight, bias


CONTRACT = Contract("linear", bind)
