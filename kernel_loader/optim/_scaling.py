"""Multiplying gradients in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.optimizers.widened import are_plain
from kernel_loader.optim import _device
from kernel_loader.optim._state import Group, with_gradients
from kernel_loader.optim._suitable import ops_take

_UNSCALE_FLOAT16 = ("cuda",)


@torch.no_grad()
def unscale(groups: Iterable[Group], grad_scale: Any) -> None:
    """Leave the gradients as torch's optimizers do under GradScaler, for whoever reads them."""
    factor = torch.as_tensor(grad_scale).reshape(()).reciprocal()
    alike: dict[tuple[Any, ...], list[Tensor]] = {}
    for grad in {param.grad: None for group in groups for param in with_gradients(group)}:
        if ops_take(grad, grad):
            alike.setdefault((grad.device, grad.dtype, type(grad)), []).append(grad)
        else:
            grad.mul_(factor.to(grad.device))
    for grads in alike.values():
        scale_alike(grads, factor.to(grads[0].device))


def scale_alike(grads: list[Tensor], factor: Tensor) -> None:
    """On an accelerator, torch multiplies a list at once only by a factor of the list's dtype."""
    dtype = grads[0].dtype
    if dtype == torch.float16 and grads[0].device.type in _UNSCALE_FLOAT16 and are_plain(grads):
        # A small factor would underflow in float16. This kernel keeps it in float32.
        factor = factor.float()
        torch._amp_foreach_non_finite_check_and_unscale_(grads, torch.zeros_like(factor), factor)
    elif dtype == torch.float16 or _device.is_on_host(factor):
        torch._foreach_mul_(grads, factor)
    else:
        torch._foreach_mul_(grads, factor.to(dtype))
