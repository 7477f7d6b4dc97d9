"""Whether a layer on an accelerator may skip the loader, which would only call torch."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.arguments import DTYPE_NAMES, size_class
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.torch_private import constant_result


def torch_serves(op: str, x: Any) -> bool:
    """For any call of the op on x whose tensors all have its dtype."""
    if type(x) is not Tensor or x.is_cpu:
        return False
    if is_dynamo_compiling():
        return bool(_when_compiled(op, x.device, x.dtype))
    if recording.active:
        return False
    size, training = size_class(x.numel()), torch.is_grad_enabled()
    return _left_to_torch(kernel(op), x.device, x.dtype, size, training)


@constant_result
def _when_compiled(op: str, device: torch.device, dtype: torch.dtype) -> bool:
    return _left_to_torch(kernel(op), device, dtype, None, True, compiled=True)


@functools.lru_cache(maxsize=256)
def _left_to_torch(
    loaded: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    size: str | None,
    training: bool,
    compiled: bool = False,
) -> bool:
    call = Call(device.type, device.index, DTYPE_NAMES[dtype], size=size)
    calls = [call, *[call._replace(features=("backward",))] * training]
    return all(loaded._router.leaves_to_torch(each, compiled) for each in calls)
