"""Sinks and a differentiable lse, over a kernel that has neither.

A sink only takes a share of each row's softmax. So the output is the kernel's, scaled by what is
left, and the kernel's own backward is right when it is given that output and the larger lse.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from kernel_loader.extensions.ops.attention.adapters.flash2_quirks import true_lse
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import kernels

_LOWEST = torch.finfo(torch.float32).min


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    settings: kernels.Settings,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    sinks = None if sinks is None else sinks.float()[:, None]
    if is_compiling():  # it refuses a function that is given one tensor twice
        k, v = k.view_as(k), v.view_as(v)
        starts_k = None if starts_k is None else starts_k.view_as(starts_k)
    out, lse = _Normalized.apply(q, k, v, sinks, starts_q, starts_k, settings, return_lse)  # type: ignore[no-untyped-call]
    return out, lse if return_lse else None


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        starts_q: Tensor | None,
        starts_k: Tensor | None,
        settings: kernels.Settings,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor]:
        out, own, seed, offset = kernels.forward(q, k, v, None, starts_q, starts_k, settings, True)
        lse = true_lse(out, own) if settings[0] == "flash" else own.reshape(own.shape[:3])
        if sinks is not None:
            left = torch.sigmoid(lse - sinks.clamp(min=_LOWEST))
            out, lse = out * left.mT[..., None].to(out.dtype), torch.logaddexp(lse, sinks)
        else:
            out, lse = _own_tensor(out), _own_tensor(lse)
        ctx.save_for_backward(q, k, v, sinks, starts_q, starts_k, out, lse, seed, offset)
        ctx.settings, ctx.return_lse, ctx.lse_has_column = settings, return_lse, own.dim() == 4
        if not is_compiling():
            ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if is_compiling():
            return _gradients(ctx, grad, grad_lse)
        found: tuple[Any, ...] = once_differentiable(_gradients)(ctx, grad, grad_lse)
        return found


def _own_tensor(view: Tensor) -> Tensor:
    """Autograd forbids changing a view that a function returns."""
    return view if is_compiling() else view.detach()


def _gradients(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    q, k, v, sinks, starts_q, starts_k, out, lse, seed, offset = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # as the kernels mark a row with no keys
    own = lse[..., None] if ctx.lse_has_column else lse
    rest = starts_q, starts_k, ctx.settings
    dq, dk, dv = kernels.backward(grad, (q, k, v), (out, own, seed, offset), *rest)
    if ctx.return_lse and grad_lse is not None:
        ones, carrier = _as_row_products(-grad_lse.mT, out)
        inputs = (q, k, torch.zeros_like(v))
        more_q, more_k, _ = kernels.backward(ones, inputs, (carrier, own, seed, offset), *rest)
        dq, dk = dq + more_q, dk + more_k
    dsinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        pull = -(grad * out).sum(-1, dtype=torch.float32).mT
        terms = (sinks - lse).exp() * (pull if grad_lse is None else pull + grad_lse)
        if starts_q is None:
            terms = terms.sum(0)
        else:  # the kernel leaves the rows past the last sequence unwritten
            terms = terms.where(torch.arange(q.shape[0], device=q.device) < starts_q[-1], 0)
        dsinks = terms.sum(1, keepdim=True)
    return dq, dk, dv, dsinks, None, None, None, None


def _as_row_products(values: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors whose rows have `values` as their dot products, to twice their dtype's digits.

    With V at zero, a backward gives each score its weight times minus that product. That is how the
    lse's gradient gets through a kernel that has no argument for it.
    """
    ones, carrier = torch.zeros_like(like), torch.zeros_like(like)
    ones[..., :2] = 1
    carrier[..., 0] = values
    carrier[..., 1] = values - carrier[..., 0]
    return ones, carrier
