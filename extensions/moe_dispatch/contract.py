"""The signature and checks of `moe_dispatch`."""

from torch import Tensor

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensors,
    dtype_name,
    size_class,
    whole_number,
)
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract


def bind(x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None) -> Bound:
    device, index, features = check_tensors(("x", "expert_ids"), x, expert_ids)
    check_dtype("x", x, FLOAT_DTYPES)
    check_dtype("expert_ids", expert_ids, INDEX_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (tokens, width)")
    if expert_ids.dim() != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {tuple(expert_ids.shape)}; it must be ({x.shape[0]}, choices)"
        )
    if (num_experts := whole_number("num_experts", num_experts)) < 1:
        raise ValueError(f"num_experts is {num_experts}; it must be at least 1")
    options = {}
    if capacity is not None:
        if (capacity := whole_number("capacity", capacity)) < 0:
            raise ValueError(f"capacity is {capacity}; it must be at least 0, or None")
        options["capacity"] = min(capacity, expert_ids.numel())
    size = size_class(x.numel())
    call = Call(device, index, dtype_name(x), tuple(features), tuple(options), size=size)
    return call, (x, expert_ids, num_experts), options


CONTRACT = Contract("moe_dispatch", bind)
