"""Whether a layer on an accelerator may skip the loader, which would only call torch."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.ranking import rank
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.torch_private import constant_result


def torch_serves(op: str, x: Any) -> bool:
    """For any call of the op whose tensors all have the dtype of x.

    Under torch.compile our Triton kernels count only if preferred, since it fuses these ops itself.
    """
    if type(x) is not Tensor or x.is_cpu:
        return False
    if is_dynamo_compiling():
        return bool(_when_compiled(op, x.device, x.dtype))
    return not recording.active and _reference_is_first(kernel(op), x.device, x.dtype, False)


@constant_result
def _when_compiled(op: str, device: torch.device, dtype: torch.dtype) -> bool:
    return _reference_is_first(kernel(op), device, dtype, True)


@functools.lru_cache(maxsize=256)
def _reference_is_first(
    loaded: Kernel, device: torch.device, dtype: torch.dtype, compiled: bool
) -> bool:
    router = loaded._router
    settings, op = router._settings, loaded._contract.op
    extensions = [candidate.extension for candidate in router.candidates.values()]
    extensions = [e for e in extensions if e.devices is None or device.type in e.devices]
    # Timings, and other packages' extensions, may choose by a call's size.
    if any(m.op == op and m.device.startswith(device.type) for m in router._tuning.measurements):
        return False
    if not all(isinstance(extension, BuiltinExtension) for extension in extensions):
        return False
    if compiled:
        extensions = [
            e for e in extensions if not isinstance(e, TritonKernels) or settings.prefers(e.name)
        ]
    for features in ((), ("backward",)):
        call = Call(device.type, device.index, str(dtype).removeprefix("torch."), features)
        able = (v for v in rank(extensions, settings, this_machine(), call) if not v.refusals)
        if not isinstance(next((v.extension for v in able), None), ReferenceExtension):
            return False
    return True
