"""The signature and checks of `grad_norm`."""

import math

from kernel_loader.extensions.arguments import finite_number
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.optimizer_step.checks import Tensors, as_list, describe


def bind(grads: Tensors, *, norm_type: float = 2.0) -> Bound:
    tensors = as_list("grads", grads)
    call = describe({"grads": tensors})
    if (norm_type := checked_norm_type(norm_type)) == 2:
        return call, (tensors,), {}
    features = (*call.features, "norm_type")
    call = Call(call.device, call.device_index, call.dtype, features, ("norm_type",))
    return call, (tensors,), {"norm_type": norm_type}


def checked_norm_type(norm_type: float | str) -> float:
    number = math.inf if norm_type in (math.inf, "inf") else finite_number("norm_type", norm_type)
    if number <= 0:
        raise ValueError(f"norm_type is {number}; it must be above 0")
    return number


CONTRACT = Contract("grad_norm", bind)
