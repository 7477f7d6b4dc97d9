"""The frame of the plain-torch steps: widen to float32, update, round back."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import functorch_active

# Widened copies and temporaries exist for about this many elements at once.
_BATCH_ELEMENTS = 1 << 26
# At this step, beta^step is 0 for any beta, so no moment is corrected.
UNBIASED = 1e30


def step_widened(
    update: Callable[..., None],
    params: list[Tensor],
    grads: list[Tensor],
    states: Sequence[list[Tensor] | None],
    masters: list[Tensor] | None,
    grad_factor: float | Tensor,
    *,
    dtype: torch.dtype | None = None,
    counts: list[Tensor] | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """`update(weights, grads, *states)` changes the weights and states in place, not the grads.

    They reach it in `dtype`, by default at least float32. `counts` reach it by that name.
    """
    dtype = dtype or torch.promote_types(params[0].dtype, torch.float32)
    skips = None if found_inf is None else found_inf != 0
    with torch.no_grad():
        for batch in _batches(params):
            if masters is not None:
                follow_changed_weights(params[batch], masters[batch])
            kept = [tensors[batch] for tensors in (masters or params, *states) if tensors]
            wide = [_as(tensors, dtype, copy=skips is not None) for tensors in kept]
            slopes = _scaled(grads[batch], dtype, grad_factor)
            update(wide[0], slopes, *wide[1:], **({"counts": counts[batch]} if counts else {}))
            for targets, values in zip(kept, wide, strict=True):
                if skips is not None:
                    _copy_unless(skips, targets, values)
                elif targets[0].dtype != dtype:
                    _copy(targets, values)
            if masters is not None:
                _copy(params[batch], masters[batch])


def follow_changed_weights(params: list[Tensor], masters: list[Tensor]) -> None:
    """A weight that was changed since the last step overrules its master."""
    in_place = are_plain(masters)
    for param, master in zip(params, masters, strict=True):
        is_current = master.to(param.dtype) == param
        if in_place:
            torch.where(is_current, master, param, out=master)
        else:
            master.copy_(torch.where(is_current, master, param))


def grad_factor(maximize: bool, grad_scale: float) -> float:
    return (-1 if maximize else 1) / grad_scale


def corrections(step: float, betas: Sequence[float]) -> list[float]:
    return [1 - beta**step for beta in betas]


def update_moments(
    grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor], betas: Sequence[float]
) -> None:
    torch._foreach_lerp_(exp_avgs, grads, 1 - betas[0])
    torch._foreach_mul_(exp_avg_sqs, betas[1])
    torch._foreach_addcmul_(exp_avg_sqs, grads, grads, 1 - betas[1])


def denominators(exp_avg_sqs: list[Tensor], correction: float | Tensor, eps: float) -> list[Tensor]:
    """A `correction` that is a tensor has an element for each of the others."""
    roots = list(torch._foreach_sqrt(exp_avg_sqs))
    root = correction**0.5
    torch._foreach_div_(roots, root.unbind() if isinstance(root, Tensor) else root)
    torch._foreach_add_(roots, eps)
    return roots


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Subclasses, tracers and transforms know only the commoner multi-tensor operators."""
    if is_traced() or functorch_active():
        return False
    return {Tensor, Parameter}.issuperset(map(type, tensors))


def _as(tensors: list[Tensor], dtype: torch.dtype, copy: bool = False) -> list[Tensor]:
    if tensors[0].dtype == dtype and not copy:
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    _copy(copies, tensors)
    return copies


def _scaled(grads: list[Tensor], dtype: torch.dtype, factor: float | Tensor) -> list[Tensor]:
    slopes = _as(grads, dtype)
    if not isinstance(factor, Tensor) and factor == 1:
        return slopes
    if grads[0].dtype == dtype:
        return list(torch._foreach_mul(slopes, factor))
    torch._foreach_mul_(slopes, factor)
    return slopes


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    if len(targets) > 1 and are_plain([*targets, *values]):
        torch._foreach_copy_(targets, values)
        return
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _copy_unless(skips: Tensor, targets: list[Tensor], values: list[Tensor]) -> None:
    _copy(targets, [torch.where(skips, *pair) for pair in zip(targets, values, strict=True)])


def _batches(params: list[Tensor]) -> Iterator[slice]:
    """A tensor that passes the limit by itself stands alone."""
    start = elements = 0
    for end, param in enumerate(params):
        elements += param.numel()
        if end > start and elements > _BATCH_ELEMENTS:
            yield slice(start, end)
            start, elements = end, param.numel()
    yield slice(start, len(params))
