"""Gradient clipping."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._ops import kernel
from kernel_loader.extensions.grad_norm.contract import checked_norm_type
from kernel_loader.extensions.optimizer_step.checks import checked_setting


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, but the norm is never in less than float32."""
    max_norm = math.inf if max_norm == math.inf else checked_setting("max_norm", max_norm)
    norm_type = checked_norm_type(norm_type)
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if not isinstance(param, Tensor):
            raise TypeError(f"parameters must hold tensors, not {type(param).__name__}")
        if (grad := param.grad) is not None:
            alike.setdefault((grad.device, grad.dtype), []).append(grad)
    if not alike:
        return torch.tensor(0.0)
    total, *others = [kernel("grad_norm")(grads, norm_type=norm_type) for grads in alike.values()]
    if others:
        norms = torch.stack([total, *(norm.to(total.device) for norm in others)])
        total = torch.linalg.vector_norm(norms, norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients have a non-finite norm ({float(total)}): cannot clip")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    # Where asking costs no wait for a device, a pass that would change nothing is left out.
    if is_compiling() or not factor.is_cpu or factor != 1:
        with torch.no_grad():
            for (device, _), grads in alike.items():
                torch._foreach_mul_(grads, factor.to(device))
    return total  # type: ignore[no-any-return]
