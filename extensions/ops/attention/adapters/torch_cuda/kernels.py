"""The private operators of torch's flash and cuDNN kernels, in one form, on `(B, S, H, D)`."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.ops.attention.adapters.adapting import CAUSAL, UNBOUNDED
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import aligned
from kernel_loader.extensions.ops.attention.options import Window

aten = torch.ops.aten

# "flash" or "cudnn", the scale, dropout_p, the window, and the most queries and keys of a sequence.
# A plain tuple, which torch.compile can pass to an autograd function.
Settings = tuple[str, float, float, Window, int, int]

# The positional arguments that we fill, by operator. A star stands for a name that has changed.
_SIGNATURES = {
    "_flash_attention_forward": "query key value cum_seq_q cum_seq_k max_q max_k dropout_p "
    "is_causal return_debug_mask",
    "_flash_attention_backward": "grad_out query key value out logsumexp cum_seq_q cum_seq_k "
    "max_q max_k dropout_p is_causal * *",
    "_scaled_dot_product_cudnn_attention": "query key value attn_bias compute_log_sumexp "
    "dropout_p is_causal",
    "_scaled_dot_product_cudnn_attention_backward": "grad_out query key value out logsumexp "
    "philox_seed philox_offset attn_bias cum_seq_q cum_seq_k max_q max_k dropout_p is_causal",
    "_scaled_dot_product_efficient_attention": "query key value attn_bias compute_log_sumexp "
    "dropout_p is_causal",
    "_efficient_attention_forward": "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q "
    "max_seqlen_k dropout_p custom_mask_type compute_log_sumexp",
}


def check_signatures() -> None:
    """Torch may change these in any release. Its SDPA then serves instead, with no warning."""
    for name, wanted in _SIGNATURES.items():
        schema = getattr(aten, name).default._schema if hasattr(aten, name) else None
        found = [argument.name for argument in schema.arguments] if schema else []
        pairs = zip(wanted.split(), found, strict=False)
        if len(found) < len(wanted.split()) or any(ours not in (own, "*") for ours, own in pairs):
            reason = f"torch {torch.__version__} has changed its operator {name}"
            raise RefusalError(Refusal(reason, "upgrade kernel-loader"))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    settings: Settings,
    needs_lse: bool = False,
) -> tuple[Tensor, ...]:
    """The output, which has a gradient. With gradients off, then the lse and the random state.

    Only cuDNN takes a mask, and only the flash kernel packed sequences or a window.
    """
    kernel, scale, dropout_p, window, queries, keys = settings
    if kernel == "flash":
        out, lse, seed, offset, _ = aten._flash_attention_forward.default(
            *(q, k, v, starts_q, starts_k, queries, keys, dropout_p, window == CAUSAL, False),
            scale=scale,
            **_sides(window),
        )
        return out, lse, seed, offset
    bias = None if mask is None else as_bias(mask, q.dtype, keys, pad_rows=False)
    inputs = _heads_first(q), _heads_first(k), _heads_first(v), bias
    if needs_statistics(q, k, v):
        return (cudnn.differentiable(*inputs, window == CAUSAL, scale).transpose(1, 2),)
    out, lse, seed, offset = cudnn.forward(*inputs, needs_lse, window == CAUSAL, scale)
    return out.transpose(1, 2), lse, seed, offset


def backward(
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    """`results` are those of `forward`, with no mask; the output and the lse may be changed."""
    kernel, scale, dropout_p, window, queries, keys = settings
    (q, k, v), (out, lse, seed, offset) = inputs, results
    if kernel == "flash":
        dq, dk, dv = aten._flash_attention_backward.default(
            *(grad, q, k, v, out, lse, starts_q, starts_k, queries, keys),
            *(dropout_p, window == CAUSAL, seed, offset),
            scale=scale,
            **_sides(window),
        )
        return dq, dk, dv
    dq, dk, dv = cudnn.backward(
        *(grad.transpose(1, 2), _heads_first(q), _heads_first(k), _heads_first(v), None),
        *(out.transpose(1, 2), lse, seed, offset, window == CAUSAL, scale),
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def needs_statistics(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernel must keep the lse for its backward."""
    return (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()


def _sides(window: Window) -> dict[str, Any]:
    if window in (UNBOUNDED, CAUSAL):
        return {}
    return {"window_size_left": window[0], "window_size_right": window[1]}


def _heads_first(x: Tensor) -> Tensor:
    return (aligned(x) if 0 in x.stride() else x).transpose(1, 2)
