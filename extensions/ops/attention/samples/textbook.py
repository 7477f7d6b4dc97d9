"""Attention as the manual defines it, one sequence at a time. Shares no code with a backend."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.accuracy import unit_taken
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


@unit_taken(also_at=["v"], not_at=["output 1"])  # the lse is of another scale
def textbook(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    packed = q.dim() == 3
    if packed:
        q, k, v = q[None], k[None], v[None]
    batch, queries, heads = q.shape[:3]
    nothing = (
        q[..., :0].sum() + k[..., :0].sum() + v[..., :0].sum()
    )  # keeps empty calls in the graph
    out = nothing.expand(batch, queries, heads, v.shape[3]).clone()
    lse = torch.full((batch, heads, queries), -torch.inf, dtype=q.dtype)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(batch, heads, queries, k.shape[1])
    rows_q = _rows(seq_len_info_q, batch, queries, packed)
    rows_k = _rows(seq_len_info_kv or seq_len_info_q, batch, k.shape[1], packed)
    for sequence, (i, j) in enumerate(zip(rows_q, rows_k, strict=True)):
        b = 0 if packed else sequence
        mask = None if attn_mask is None else attn_mask[b][:, i][:, :, j]
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(rows_q), heads)[sequence]
        out[b, i], lse[b, :, i] = _one_sequence(q[b, i], k[b, j], v[b, j], mask, slopes, **options)
    if q.dtype != torch.float64:
        lse = lse.float()
    if packed:
        out, lse = out[0], lse[0]
    return (out, lse) if return_lse else out


def _rows(info: SeqLenInfo | None, batch: int, width: int, packed: bool) -> list[Tensor]:
    """Where each sequence's tokens are in its row."""
    lengths = [width] * batch if info is None else list(info.seqlens)
    if packed:
        return list(torch.arange(width).split(lengths))
    if info is None or info.indices is None or not lengths:
        return [torch.arange(length) for length in lengths]
    return [own % width for own in info.indices.cpu().long().split(lengths)]


def _one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    queries, heads, dim = q.shape
    keys = len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(q.dtype)
    hidden = (ahead > 0) & bool(causal)
    left, right = window or (None, None)
    if left is not None and left >= 0:
        hidden = hidden | (-ahead > left)
    if right is not None and right >= 0:
        hidden = hidden | (ahead > right)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores = (scores + mask).to(q.dtype)
    scores = torch.where(hidden, -torch.inf, scores)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, queries, 1)], -1)
    live = (scores != -torch.inf).any(-1)
    scores = torch.where(live[..., None], scores, 0)
    weights = scores.softmax(-1)[..., :keys] * live[..., None]
    lse = torch.where(live, scores.logsumexp(-1), -torch.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse
