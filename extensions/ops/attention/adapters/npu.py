"""Attention through torch_npu's npu_fusion_attention, on Ascend devices."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.ops.attention.adapters import sdpa
from kernel_loader.extensions.ops.attention.adapters.adapting import (
    CAUSAL,
    UNBOUNDED,
    adapt,
    attend_trimmed,
    blind_queries,
    one_mask,
    open_empty_rows,
    widen,
    zero_rows,
    zeros_in_graph,
)
from kernel_loader.extensions.ops.attention.dense import Geometry, attend_padded
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.unpad import Packing, attend_dense_or_packed

_FULL_MASK, _CAUSAL_FROM_BOTTOM_RIGHT, _BAND = 1, 3, 4  # values of sparse_mode
_TRIANGLE_SIZE = 2048  # the last two take this fixed mask, whatever the lengths
_MOST_HEADS, _MOST_SEQUENCES, _MOST_TOKENS = 256, 1000, 1_000_000
_triangles: dict[torch.device, Tensor] = {}


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if q.shape[-2] > _MOST_HEADS:
        return sdpa.flash_attention(q, k, v, **options)
    return adapt(_attend, q, k, v, **options)


def notes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Iterator[str]:
    if q.shape[-2] > _MOST_HEADS:
        yield f"hands the call to torch's attention: the kernel takes {_MOST_HEADS} heads at most"
    elif "attn_mask" in options or "alibi_slopes" in options:
        yield "must expand the mask or bias to every query and key"


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if "attn_mask" in options or "alibi_slopes" in options:
        return attend_padded(_attend_masked, q, k, v, **options)
    if "seq_len_info_q" in options:
        return attend_dense_or_packed(_attend_packed, q, k, v, **options)
    return attend_trimmed(_attend_band, q, k, v, **options)


def _attend_band(
    q: Tensor, k: Tensor, v: Tensor, window: Window, attn_mask: None = None, **options: Any
) -> Tensor:
    if window == UNBOUNDED:
        return _kernel(q, k, v, **options)
    mode = _CAUSAL_FROM_BOTTOM_RIGHT if window == CAUSAL else _BAND
    if mode == _BAND:
        longest = max(q.shape[-3], k.shape[-3])
        left, right = (longest if side < 0 else min(side, longest) for side in window)
        options.update(pre_tockens=left, next_tockens=right)
    return _kernel(q, k, v, atten_mask=_triangle(q.device), sparse_mode=mode, **options)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, **options: Any
) -> tuple[Tensor, None]:
    """The kernel allows no row without a key here, so such rows fall between its calls."""
    runs = _runs(packing, options["window"])
    split_q = q.split([sum(queries) for queries, _ in runs])
    split_k, split_v = (x.split([sum(keys) for _, keys in runs]) for x in (k, v))
    outs = []
    for (queries, keys), *run in zip(runs, split_q, split_k, split_v, strict=True):
        if queries[0] and keys[0]:
            options["actual_seq_qlen"] = list(itertools.accumulate(queries))
            options["actual_seq_kvlen"] = list(itertools.accumulate(keys))
            outs.append(_attend_band(*run, **options))
        else:
            outs.append(zeros_in_graph(*run))
    return torch.cat(outs) if len(outs) > 1 else outs[0], None


def _runs(packing: Packing, window: Window) -> list[tuple[list[int], list[int]]]:
    """Query and key lengths, grouped into what one call takes, and what has nothing to attend."""
    runs: list[tuple[list[int], list[int]]] = []
    room = 0
    for queries, keys in zip(packing[0].lengths, packing[1].lengths, strict=True):
        blind = blind_queries(queries, keys, window)
        if blind == queries:
            if queries or keys:
                runs.append(([queries], [keys]))
                room = 0
            continue
        if blind:
            runs.append(([blind], [0]))
            room = 0
        if max(queries, keys) > room or len(runs[-1][0]) == _MOST_SEQUENCES:
            runs.append(([], []))
            room = _MOST_TOKENS
        runs[-1][0].append(queries - blind)
        runs[-1][1].append(keys)
        room -= max(queries, keys)
    return runs


def _attend_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    *,
    window: Window,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    mask: Any = one_mask(geometry, q.dtype, window, attn_mask, alibi_slopes)
    mask, empty = open_empty_rows(mask)
    batch, queries, heads, keys = *q.shape[:3], k.shape[1]
    if mask.dtype == torch.bool:
        hidden = ~mask
    else:
        hidden = mask < torch.finfo(q.dtype).min / 2
        bias = mask.masked_fill(hidden, 0).to(q.dtype)
        options["pse"] = bias.expand(-1, heads, queries, keys).contiguous()
        # The vendor's pages disagree on whether pse is scaled. With a scale of 1, both are right.
        q, options["scale"] = q * options["scale"], 1.0
    hidden = hidden.expand(batch if hidden.shape[1] > 1 else -1, -1, queries, keys).contiguous()
    out = _kernel(q, k, v, atten_mask=hidden, sparse_mode=_FULL_MASK, **options)
    return zero_rows(out, empty), None


def _kernel(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, **arguments: Any) -> Tensor:
    size = max(q.shape[-1], v.shape[-1])
    out: Tensor = torch_npu.npu_fusion_attention(
        *(widen(x, size).contiguous() for x in (q, k, v)),
        head_num=q.shape[-2],
        input_layout="BSND" if q.dim() == 4 else "TND",
        keep_prob=1.0 - dropout_p,
        **arguments,
    )[0]
    return out[..., : v.shape[-1]]


def _triangle(device: torch.device) -> Tensor:
    def make() -> Tensor:
        return torch.ones(_TRIANGLE_SIZE, _TRIANGLE_SIZE, dtype=torch.bool, device=device).triu(1)

    if not is_unobserved(()):  # a traced tensor must not outlive its trace
        return make()
    if device not in _triangles:
        with torch.inference_mode(False):  # a later call may save it for backward
            _triangles[device] = make()
    return _triangles[device]
