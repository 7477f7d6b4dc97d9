"""Gradient clipping."""

import types
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._dispatch.guard import Guard
from kernel_loader._dispatch.ops import kernel
from kernel_loader.optim import _device
from kernel_loader.optim._repeats import Repeats
from kernel_loader.optim._scaling import scale_alike
from kernel_loader.optim._suitable import ops_take

_FLOAT32_MAX = torch.finfo(torch.float32).max
_MOST_PLANS = 64
# By the number of gradients: the places of those that share a device and dtype, and their calls.
_plans: dict[int, tuple[Guard, list[tuple[list[int], Repeats]]]] = {}


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, but the norm is never in less than float32."""
    max_norm, norm_type = _as_float("max_norm", max_norm), _as_float("norm_type", norm_type)
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params and isinstance(parameters, types.GeneratorType):
        warnings.warn("parameters is an empty generator, so nothing is clipped", stacklevel=2)
    grads = []
    for param in params:
        if not hasattr(param, "grad"):
            raise TypeError(f"parameters must hold tensors, not {type(param).__name__}")
        if (grad := param.grad) is not None:
            grads.append(grad)
    suits_op = 0 < norm_type <= _FLOAT32_MAX or norm_type == torch.inf
    measured = _measured(grads, norm_type) if suits_op else None
    if measured is None:
        norm = torch.nn.utils.clip_grad_norm_(
            params, max_norm, norm_type, error_if_nonfinite, foreach
        )
        return norm.to(torch.promote_types(norm.dtype, torch.float32))
    if not measured:
        return torch.tensor(0.0)
    total, *others = [norm for _, norm in measured]
    if others:
        norms = torch.stack([total, *(norm.to(total.device) for norm in others)])
        total = torch.linalg.vector_norm(norms, norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients have a non-finite norm ({float(total)}): cannot clip")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    # Where asking costs no wait for a device, a pass that would change nothing is left out.
    if is_compiling() or not _device.is_on_host(factor) or factor != 1:
        with torch.no_grad():
            for alike, _ in measured:
                scale_alike(alike, factor.to(alike[0].device))
    return total


def _measured(grads: list[Tensor], norm_type: float) -> list[tuple[list[Tensor], Tensor]] | None:
    """The gradients of each device and dtype, with their norm. None if only torch takes them."""
    plan = None if is_compiling() else _plans.get(len(grads))
    if plan is None or not plan[0].passes(grads):
        if not all([ops_take(grad, grad) for grad in grads]):
            return None
        alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for place, grad in enumerate(grads):
            alike.setdefault((grad.device, grad.dtype), []).append(place)
        if is_compiling():
            lists = [[grads[place] for place in places] for places in alike.values()]
            return [(own, kernel("grad_norm")(own, norm_type=norm_type)) for own in lists]
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = Guard(grads), [(places, Repeats("grad_norm")) for places in alike.values()]
        _plans[len(grads)] = plan
    measured = []
    for places, calls in plan[1]:
        own = [grads[place] for place in places]
        measured.append((own, calls.prepare({"grads": own}, {"norm_type": norm_type}).launch()))
    return measured


def _as_float(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None
