"""Whether a layer on an accelerator may skip the loader, which would only call torch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch import ops, recording
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.arguments import DTYPE_NAMES, size_class
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.torch_private import constant_result

# With a gradient, an op of ours costs the host more than a few of torch's. Where it joins only two
# of those, it takes about this many elements for the saved reads and writes to pay for that.
LEAST_TO_TRAIN = 1 << 22


def torch_serves(op: str, x: Any) -> bool:
    """For any call of the op on x whose tensors all have its dtype. Every layer asks this."""
    if type(x) is not Tensor or x.is_cpu:
        return False
    if is_dynamo_compiling():
        return bool(_when_compiled(op, x.device, x.dtype))
    if recording.active or type(elements := x.numel()) is not int:  # as under torch.jit.trace
        return False
    key = op, x.device, x.dtype, elements.bit_length(), torch.is_grad_enabled()
    verdict = ops.left_to_torch.get(key)
    if verdict is None or ops.registered != REGISTRY._registered:
        verdict = _is_left(op, x.device, x.dtype, size_class(elements), key[-1], compiled=False)
        ops.left_to_torch[key] = verdict
    return verdict


def is_too_small_to_train(x: Any, other: Any) -> bool:
    """For an op that joins only two of torch's kernels, on these two tensors."""
    if not (torch.is_grad_enabled() and type(x) is type(other) is Tensor and x.is_cuda):
        return False
    return bool((x.requires_grad or other.requires_grad) and x.numel() < LEAST_TO_TRAIN)


@constant_result
def _when_compiled(op: str, device: torch.device, dtype: torch.dtype) -> bool:
    return _is_left(op, device, dtype, None, True, compiled=True)


def _is_left(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    size: str | None,
    training: bool,
    compiled: bool,
) -> bool:
    call = Call(device.type, device.index, DTYPE_NAMES[dtype], size=size)
    calls = [call, *[call._replace(features=("backward",))] * training]
    return all(ops.kernel(op)._router.leaves_to_torch(each, compiled) for each in calls)
