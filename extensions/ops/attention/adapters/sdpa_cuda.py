"""torch's SDPA on an NVIDIA GPU, kept from the calls that the kernel of its choice gets wrong.

This module and `torch_cuda` steer round the faults below, most of which give no error. They come
before `sdpa_kernel`. These were seen on an H100:

- cuDNN, when the output's gradient comes in a second layout.
- cuDNN's gradient, when `Sk % 128` is 64 and the call has a mask or is not causal.
- Over 65,535 sequences.
- The efficient kernel, when a head's mask or a batch entry's q, k or v has 2**31 elements.
- The efficient kernel, when saved tensors are offloaded and so lose their strides.

These are known from torch's source and bug reports:

- The efficient kernel's dropout over 2**31 scores, and cuDNN on a tensor of 2**31 elements.
- cuDNN 9.19 to 9.25.0 on one query, on sm10x and sm11x.
- The flash kernel's dropout after `activate_flash_attention_impl`.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    functorch_active,
    jit_tracing,
)
from kernel_loader.extensions.ops.attention.adapters.adapting import is_exporting
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias
from kernel_loader.extensions.ops.attention.adapters.layouts import in_order, with_saved_layouts
from kernel_loader.extensions.ops.attention.adapters.torch_kernels import (
    cudnn_is_wrong,
    flash_drops,
    is_enabled,
)
from kernel_loader.extensions.ops.attention.adapters.torch_limits import Reach, reach_of

aten = torch.ops.aten


def attend(
    sdpa: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    """Takes what `sdpa` takes, in the form for a fused kernel."""
    out = with_saved_layouts(sdpa, q, k, v, mask, **options)
    if out.requires_grad and _may_be_cudnn(q) and not _hides_backward():
        strides = out.stride()  # see `torch_cuda.cudnn`
        hook = torch.utils.hooks.unserializable_hook(
            lambda grad: None if grad is None else in_order(grad, strides)
        )
        out.register_hook(hook)
    return out


def must_choose(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, dropout_p: float
) -> bool:
    """Whether `chosen_kernel` must serve. A program that is saved keeps the portable operator."""
    if is_exporting() if is_compiling() else jit_tracing():
        return False
    if (reach := _reach(q)) is None:
        return False
    if dropout_p and mask is None and q.dtype.itemsize == 2 and not flash_drops():
        return is_enabled("flash")
    if not _may_be_cudnn(q):
        return False
    trains = _trains(q, k, v, mask)
    if (trains and _hides_backward()) or not (reach.cudnn or _others_are_limited()):
        return True
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return cudnn_is_wrong(reach, q, k, v, mask, is_causal, trains)


def chosen_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    enable_gqa: bool,
) -> Tensor:
    """As SDPA, on the flash kernel or else the efficient one."""
    if flash_serves(q, mask, dropout_p):
        flash = aten._scaled_dot_product_flash_attention.default
        return cast(Tensor, flash(q, k, v, dropout_p, is_causal, scale=scale)[0])
    keeps_lse = _trains(q, k, v, mask)
    if mask is not None:
        mask = as_bias(mask, q.dtype, k.shape[2], pad_rows=True).expand(*q.shape[:3], -1)
    efficient = aten._scaled_dot_product_efficient_attention.default
    return cast(Tensor, efficient(q, k, v, mask, keeps_lse, dropout_p, is_causal, scale=scale)[0])


def flash_serves(q: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """Whether torch's flash kernel, on AMD too, takes the call with or without a gradient."""
    if mask is not None or q.dtype.itemsize != 2 or (dropout_p and not flash_drops()):
        return False
    return q.shape[3] <= _flash_head(q.device.index) and is_enabled("flash")


@constant_result
def _flash_head(index: int) -> int:
    machine = this_machine()
    device = machine.device("cuda", index)
    if device is None or not machine.torch_has_flash:
        return 0
    if device.capability is None:
        return 256
    reach = reach_of(device, machine)
    return 0 if not reach.flash else 192 if reach.small_memory else 256


def _reach(q: Tensor) -> Reach | None:
    fields = _reach_fields(q.device.index)
    return Reach(*fields) if fields else None


@constant_result
def _reach_fields(index: int) -> tuple[bool, ...]:
    machine = this_machine()
    device = machine.device("cuda", index)
    is_recent = device is not None and (device.capability or (0, 0)) >= (8, 0)
    return tuple(reach_of(device, machine)) if device and is_recent else ()


def _may_be_cudnn(q: Tensor) -> bool:
    if q.dtype.itemsize != 2 or not is_enabled("cudnn") or (reach := _reach(q)) is None:
        return False
    return reach.cudnn_is_first or _others_are_limited()


def _others_are_limited() -> bool:
    return not (is_enabled("flash") and is_enabled("efficient"))


def _hides_backward() -> bool:
    """Whether the layout of a gradient is out of our hands."""
    return is_compiling() or functorch_active()


def _trains(*tensors: Tensor | None) -> bool:
    """Under `vmap`, a tensor does not show that it needs a gradient."""
    if functorch_active():
        return torch.is_grad_enabled()
    return any([wants_grad(x) for x in tensors])
