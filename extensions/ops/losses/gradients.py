"""The gradients of `linear_cross_entropy`, which a reduced loss takes while its logits exist."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.modes import is_traced, wants_grad, watcher
from kernel_loader.extensions.core.torch_private import functorch_active, has_storage
from kernel_loader.extensions.ops.losses.formulas import (
    Reduction,
    head_loss,
    is_jit_tracing,
    wide_dtype,
)

Gradients = Sequence[Tensor | None]  # of hidden, weight and bias
_NAMES = ("hidden", "weight", "bias")
_PLAIN_TYPES = ("Tensor", "Parameter", "FakeTensor")


def may_work_in_place(*tensors: Tensor | None) -> bool:
    """Whether no tool records or transforms the call. Batched gradients have no storage."""
    if is_traced() or functorch_active() or watcher():
        return False
    given = (tensor for tensor in tensors if tensor is not None)
    return all(type(x).__name__ in _PLAIN_TYPES and has_storage(x) for x in given)


def taken_early(reduction: Reduction, *tensors: Tensor | None) -> list[bool]:
    """Not in a trace, whose program must be the same with and without gradients."""
    early = reduction != "none" and not is_jit_tracing()
    return [early and wants_grad(tensor) for tensor in tensors]


def empty_loss(target: Tensor, reduction: Reduction, dtype: torch.dtype = torch.float32) -> Tensor:
    return target.new_empty(target.shape if reduction == "none" else (), dtype=dtype)


def empty_gradients(hidden: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor | None, ...]:
    """At least float32, because they are sums, and a float16 loss is scaled only later."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    dtype = wide_dtype(weight)
    return tuple(weight.new_empty(shape, dtype=dtype) if want else None for shape, want in shapes)


def head_gradients(
    backward: Callable[..., Gradients] | None,
    grad_loss: Tensor,
    early: Gradients | None,
    wanted: Sequence[bool],
    reduction: Reduction,
    inputs: dict[str, Any],
) -> Gradients:
    """From the early ones if there are any, else by the `backward` launch, else by the formula."""
    # Under create_graph the early gradients would pass for constants.
    if early is not None and not torch.is_grad_enabled():
        dtype, pairs = inputs["weight"].dtype, zip(early, wanted, strict=True)
        return [_scaled(g, grad_loss, dtype) if w and g is not None else None for g, w in pairs]
    # torch.func always asks for a graph, and would keep all the formula's logits.
    if backward is None or (torch.is_grad_enabled() and not functorch_active()):
        return _through_formula(grad_loss, wanted, reduction, inputs)
    if reduction == "mean":
        grad_loss = grad_loss / (inputs["target"].long() != inputs["ignore_index"]).sum()
    wants = {f"wants_{name}": want for name, want in zip(_NAMES, wanted, strict=True)}
    return backward(scales=grad_loss, **inputs, **wants)


def _scaled(early: Tensor, grad_loss: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, with no second float32 copy. `early` is kept for a second backward."""
    if not may_work_in_place(early, grad_loss):
        return early * grad_loss
    return torch.mul(early, grad_loss, out=torch.empty_like(early, dtype=dtype))


def _through_formula(
    grad_loss: Tensor, wanted: Sequence[bool], reduction: Reduction, inputs: dict[str, Any]
) -> Gradients:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(grad_loss.device.type):
        # Views, so that a tied weight's gradient leaves out its path through hidden.
        names = (name for name, want in zip(_NAMES, wanted, strict=True) if want)
        leaves = {name: inputs[name].view_as(inputs[name]) for name in names}
        loss = head_loss(**inputs | leaves, reduction=reduction)
        grads = torch.autograd.grad(
            loss, [*leaves.values()], grad_loss, create_graph=differentiable
        )
    found = dict(zip(leaves, grads, strict=True))
    return [found.get(name) for name in _NAMES]
