"""What a kernel of `flash_attention` computes, and the gradient that all such kernels share.

Inputs are `(B, S, H, D)`; packed sequences come as one batch row. `starts_*` are running totals of
the lengths, `longest_*` their greatest, and `indices_*` the real tokens of a padded batch, if they
do not come first. A key is seen from `left` before the aligned diagonal to `right` after it, where
-1 is unbounded. A scale of None is the default, and a softcap of 0 is none.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.torch_private import jit_tracing
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION
from kernel_loader.extensions.ops.attention.options import Window, per_head_floats
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_WHOLE_ROWS = (None, None, None, None, 0, 0)


@FLASH_ATTENTION.steps
def _attend(
    kernels: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None,
    seq_len_info_kv: SeqLenInfo | None,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if not (attn_mask is None and alibi_slopes is None and sinks is None):
        alibi_slopes, sinks = per_head_floats(alibi_slopes, sinks)
        training = training or wants_grad(attn_mask) or wants_grad(sinks)
    if training and not is_compiling() and jit_tracing():
        training = False  # torch.jit.trace repeats itself without gradients, and expects the same
    sequences: tuple[Any, ...] = _WHOLE_ROWS
    packed = False
    if seq_len_info_q is not None and seq_len_info_kv is not None:
        packed = q.dim() == 3
        sequences = _sequences((seq_len_info_q, seq_len_info_kv), q.device, packed)
        if packed:
            q, k, v = q[None], k[None], v[None]
    # A tensor, so that a compiled or captured graph draws a new pattern on each run.
    seed = torch.randint(2**62, (), device=q.device) if dropout_p else None
    left, right = window or (-1, -1)
    starts_q, starts_k, indices_q, indices_k, longest_q, longest_k = sequences
    out, lse, _ = kernels.forward(
        q, k, v, attn_mask, alibi_slopes, sinks, starts_q, starts_k, indices_q, indices_k,
        longest_q, longest_k, packed, left, 0 if causal else right, scale, softcap or 0.0,
        dropout_p, seed, return_lse, training,
    )  # fmt: skip
    if not return_lse:
        return out.squeeze(0) if packed else out  # type: ignore[no-any-return]
    return (out.squeeze(0), lse.squeeze(0)) if packed else (out, lse)


def _sequences(
    infos: tuple[SeqLenInfo, SeqLenInfo], device: torch.device, packed: bool
) -> tuple[Any, ...]:
    (starts_q, indices_q), (starts_k, indices_k) = infos[0]._on(device), infos[1]._on(device)
    indices = (None, None) if packed else (indices_q, indices_k)
    return starts_q, starts_k, *indices, infos[0].max_seqlen, infos[1].max_seqlen


@FLASH_ATTENTION.outputs("out", "lse", internal=["saved"])
def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    indices_q: Tensor | None,
    indices_k: Tensor | None,
    longest_q: int,
    longest_k: int,
    packed: bool,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
    dropout_p: float,
    seed: Tensor | None,
    with_lse: bool,
    training: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`saved` has each row's largest score and 1 / sum; on a CPU, halves add the unrounded out."""
    batch, queries, heads, _ = q.shape
    value_dim, lse, saved = v.shape[3], None, None
    if with_lse:
        lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    if training:
        width = 2 + value_dim if q.dtype != torch.float32 and q.is_cpu else 2
        saved = q.new_empty(batch, queries, heads, width, dtype=torch.float32)
    return q.new_empty(batch, queries, heads, value_dim), lse, saved


@FLASH_ATTENTION.outputs("grad_q", "grad_k", "grad_v", "grad_mask", "grad_sinks", of="backward")
def _gradient_outputs(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    saved: Tensor,
    wants_mask: bool,
    wants_sinks: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    **inputs: Any,
) -> tuple[Tensor | None, ...]:
    wanted = (q, k, v, mask if wants_mask else None, sinks if wants_sinks else None)
    return tuple(None if x is None else x.new_empty(x.shape) for x in wanted)


@FLASH_ATTENTION.gradient
def _gradient(
    kernels: Any,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    out: Tensor,
    saved: Tensor,
    wants_mask: bool,
    wants_sinks: bool,
    **inputs: Any,
) -> dict[str, Tensor]:
    if not inputs["training"]:  # the program was traced on inputs that wanted no gradient
        out, _, saved = kernels.forward(**inputs | {"training": True})
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = grad_lse if inputs["with_lse"] else None
    found = kernels.backward(grad_out, grad_lse, out, saved, wants_mask, wants_sinks, **inputs)
    return dict(zip(("q", "k", "v", "mask", "sinks"), found, strict=True))
