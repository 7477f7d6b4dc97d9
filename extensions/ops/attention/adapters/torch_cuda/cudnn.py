"""cuDNN's kernels, on `(B, H, S, D)`.

torch finds a backward plan by the strides of q, k and v alone, and reads the output and its
gradient as they lay in that plan's first call. So both always get q's order, as the output has.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from kernel_loader.extensions.ops.attention.adapters.layouts import in_order

aten = torch.ops.aten
Results = tuple[Tensor, Tensor, Tensor, Tensor]  # the output, the lse, and the random state


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, with_lse: bool, causal: bool, scale: float
) -> Results:
    """Not to be differentiated: see `differentiable`."""
    run = torch.ops.kernel_loader._cudnn_attention if is_compiling() else _forward
    out, lse, seed, offset = run(q, k, v, bias, with_lse, causal, scale)
    return out, lse, seed, offset


def backward(grad: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The others are those of `_backward`."""
    run = torch.ops.kernel_loader._cudnn_attention_backward if is_compiling() else _backward
    dq, dk, dv = run(grad, *others)
    return dq, dk, dv


def differentiable(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Tensor:
    out: Tensor = _Attention.apply(q, k, v, bias, causal, scale)  # type: ignore[no-untyped-call]
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> Tensor:
        out, lse, seed, offset = forward(q, k, v, bias, True, causal, scale)
        ctx.save_for_backward(q, k, v, bias, out, lse, seed, offset)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        found: tuple[Any, ...] = (_gradients if is_compiling() else _gradients_once)(ctx, grad)
        return found


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *backward(grad, *ctx.saved_tensors, ctx.causal, ctx.scale), None, None, None


_gradients_once = once_differentiable(_gradients)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, with_lse: bool, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    found = torch._scaled_dot_product_cudnn_attention(
        q, k, v, bias, with_lse, 0.0, causal, scale=scale
    )
    return found[0], found[1], found[6], found[7]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward.default(
        *(in_order(grad, q.stride()), q, k, v, in_order(out, q.stride()), lse.contiguous()),
        *(seed, offset, bias, None, None, q.shape[2], k.shape[2], 0.0, causal),
        scale=scale,
    )
    return dq, dk, dv


def _empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


# torch.compile cannot capture the forward operator's other results, so ours dissolves into it
# later. The backward one stays whole, or the compiler would choose the gradient's layout.
_LIBRARY = torch.library.Library("kernel_loader", "FRAGMENT")
for _name, _function, _key in (
    ("_cudnn_attention", _forward, "CompositeImplicitAutograd"),
    ("_cudnn_attention_backward", _backward, "CompositeExplicitAutograd"),
):
    _LIBRARY.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _LIBRARY.impl(_name, _function, _key)
_LIBRARY.impl("_cudnn_attention_backward", _empty_gradients, "Meta")
