"""The updates on torch's fused optimizer kernels, which make one pass over memory.

They are never given a gradient scale: they would write the unscaled gradients back.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import has_kernel_for_key
from kernel_loader.extensions.ops.optimizers import layouts, widened
from kernel_loader.extensions.ops.optimizers.checks import HALF_DTYPES

ADAM, SGD = "aten::_fused_adam_", "aten::_fused_sgd_"
_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
# Apple's kernels compute in the half type itself, and the CPU's SGD is wrong in it.
_TAKE_HALF = {ADAM: ("cpu", "cuda", "xpu"), SGD: ("cuda", "xpu")}
_TAKE_DEVICE_SETTINGS = ("cpu", "cuda")  # others have ignored `found_inf`
_is_registered = functools.cache(has_kernel_for_key)


def has_kernel(operator: str, tensors: Sequence[Tensor], settings: Sequence[Tensor]) -> bool:
    """For these tensors in float32, and with these settings on the device."""
    if not (widened.are_plain(tensors) and can_read(tensors[0])):
        return False
    device = tensors[0].device.type
    if settings and device not in _TAKE_DEVICE_SETTINGS:
        return False
    if any(setting.dtype != torch.float32 for setting in settings):
        return False
    key = _DISPATCH_KEYS.get(device)
    return key is not None and _is_registered(operator, key)


def takes_dtype(operator: str, tensor: Tensor) -> bool:
    return tensor.dtype not in HALF_DTYPES or tensor.device.type in _TAKE_HALF[operator]


def adam(
    weights: list[Tensor],
    slopes: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    peaks: list[Tensor] | None = None,
    *,
    step: float,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    counts: list[Tensor] | None = None,
    maximize: bool = False,
    found_inf: Tensor | None = None,
) -> None:
    if counts:
        steps = list((torch.stack(counts) + step).unbind())  # one allocation, not one for each
    else:
        steps = [weights[0].new_full((), step, dtype=torch.float32)] * len(weights)
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    with layouts.flattened([weights, slopes, means, squares, peaks or []]) as flat:
        kernel(
            *flat,
            steps,
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=peaks is not None,
            maximize=maximize,
            found_inf=_one_or_zero(found_inf),
        )
    torch.autograd.graph.increment_version(weights)  # which the fused op leaves out


def sgd(
    weights: list[Tensor],
    slopes: list[Tensor],
    buffers: list[Tensor] | None = None,
    *,
    maximize: bool = False,
    found_inf: Tensor | None = None,
    **settings: float | Tensor,
) -> None:
    """`momentum` must not be negative."""
    with layouts.flattened([weights, slopes, buffers or []]) as flat:
        torch._fused_sgd_(  # type: ignore[call-overload]
            *flat,
            maximize=maximize,
            is_first_step=False,
            found_inf=_one_or_zero(found_inf),
            **settings,
        )
    torch.autograd.graph.increment_version(weights)


def _one_or_zero(found_inf: Tensor | None) -> Tensor | None:
    """torch skips only at exactly 1, yet GradScaler adds up the flags of all devices."""
    return None if found_inf is None else (found_inf != 0).float()
