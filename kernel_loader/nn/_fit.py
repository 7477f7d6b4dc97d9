"""Whether an op treats a layer's call as torch would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.modes import watcher
from kernel_loader.extensions.core.torch_private import jit_tracing, without_jit_tracing

HALF_DTYPES = (torch.bfloat16, torch.float16)
NARROW_DTYPES = (torch.float32, *HALF_DTYPES)
_TRACERS = ("FakeTensor", "FunctionalTensor")  # they stand for plain tensors
_STRIDED = torch.strided


def layer_check(fits: Callable[..., bool]) -> Callable[..., bool]:
    """No call fits under a tool that needs torch's own code: the stock layer's suits it best."""

    def check(*args: Any) -> bool:
        if watcher():
            return False
        if is_dynamo_compiling() or not jit_tracing():
            return fits(*args)
        with without_jit_tracing():  # which would warn of each size that is compared
            return fits(*args)

    return check


def is_plain(tensor: Any) -> bool:
    """A dense tensor. Any subclass, such as a quantized weight, may redefine torch's functions."""
    kind = type(tensor)
    if kind is Tensor or kind is Parameter or kind.__name__ in _TRACERS:
        return tensor.layout is _STRIDED and not tensor.is_nested
    return False


def is_plain_beside(tensor: Any, x: Tensor) -> bool:
    """Plain, and on the device of x."""
    return is_plain(tensor) and ((tensor.is_cpu and x.is_cpu) or tensor.device == x.device)


def is_usual_eps(eps: Any) -> bool:
    """torch takes any number. Outside this range, its float32 arithmetic decides the answer."""
    return isinstance(eps, float) and 1e-37 <= eps <= 1e38


def fits_linear(x: Tensor, weight: Any, bias: Any) -> bool:
    if not (is_plain(x) and is_plain_beside(weight, x)):
        return False
    shape, sizes, dtype = weight.shape, x.shape, x.dtype
    if len(shape) != 2 or not sizes or sizes[-1] != shape[1]:
        return False
    weight_dtype = bias_dtype = weight.dtype
    if bias is not None:
        if not is_plain_beside(bias, x) or bias.shape != (shape[0],):
            return False
        bias_dtype = bias.dtype
    if weight_dtype is dtype and bias_dtype is dtype:
        return dtype in FLOAT_DTYPES
    lowered = all(each in NARROW_DTYPES for each in (dtype, weight_dtype, bias_dtype))
    return lowered and autocast_dtype(x.device.type) is not None


def fits_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> bool:
    """Each norm has its own rule for the dtypes of its parameters."""
    if not (is_plain(x) and x.dtype in FLOAT_DTYPES):
        return False
    if not (isinstance(shape, tuple) and shape and is_usual_eps(eps)):
        return False
    if weight is not None and not (is_plain_beside(weight, x) and weight.shape == shape):
        return False
    if bias is not None and not (is_plain_beside(bias, x) and bias.shape == shape):
        return False
    # On accelerators, autocast makes torch's norms return float32.
    return x.is_cpu or autocast_dtype(x.device.type) is None
