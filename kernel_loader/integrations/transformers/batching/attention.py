"""Attention over a continuous batch: one row that holds the new tokens of many requests.

A batch that is compiled or captured is padded, with tokens and with empty requests.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.waiting import stays_unread
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.integrations.transformers.attention.one_pass import shared_by_layers


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_to_requests(
    module: Any, q: Tensor, k: Tensor, v: Tensor, batch: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """Takes `(tokens, H, D)`, and returns `(1, tokens, H, D)`. As the cache, it is not compiled."""
    in_place, k_ends = batch.get("block_table") is not None, batch["cu_seq_lens_k"]
    shared = shared_by_layers(module, batch["cu_seq_lens_q"])
    if id(k_ends) not in shared:  # each kind of layer has its own
        shared[id(k_ends)] = k_ends, _places(batch) if in_place else _requests(batch)
    found = shared[id(k_ends)][1]
    if in_place:
        return _in_place(q, k, v, found, batch, options)[None]
    info_q, info_kv, tokens, keys = found
    options = dict(options, causal=True, window=_window(module))
    out = kernel("flash_attention")(q[:tokens], k[:keys], v[:keys], info_q, info_kv, **options)
    padding = q.shape[0] - out.shape[0]
    return (F.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out.contiguous())[None]


def _requests(batch: dict[str, Any]) -> tuple[SeqLenInfo, SeqLenInfo, int | None, int | None]:
    """Their queries and keys, and how many there are of each, if the host knows."""
    q_ends, k_ends = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]
    if stays_unread(q_ends):
        info_q = SeqLenInfo._unread(q_ends, batch["max_length_q"])
        return info_q, SeqLenInfo._unread(k_ends, batch["max_length_k"]), None, None
    queries, keys = torch.stack((q_ends, k_ends)).diff().tolist()
    count = sum(length > 0 for length in queries)
    info_q, info_kv = (SeqLenInfo.from_lengths(lengths[:count]) for lengths in (queries, keys))
    return info_q, info_kv, sum(queries), sum(keys)


def _places(batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each request's length, and the slot of its new token."""
    lengths, size = batch["cu_seq_lens_k"].diff(), batch["k_cache"].shape[1]
    last = (lengths.long() - 1).clamp(min=0)
    blocks = batch["block_table"].gather(1, (last // size)[:, None])[:, 0]
    return lengths, (last % size).add(blocks, alpha=size).where(lengths > 0, -1)


def _in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    places: tuple[Tensor, Tensor],
    batch: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """One new token for each request. The cache has left the writing to us."""
    (lengths, slots), caches = places, (batch["k_cache"], batch["v_cache"])
    kernel("kv_cache_write")(k, v, *caches, slots, check_indices=False)
    out: Tensor = kernel("paged_attention")(
        q[:, None], *caches, batch["block_table"], lengths, check_indices=False, **options
    )
    return out[:, 0]


def _window(module: Any) -> tuple[int, int] | None:
    """By the rule that gives the layer its kind of cache."""
    size = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    slides = size is not None and (kinds is None or kinds[module.layer_idx] == "sliding_attention")
    return (size - 1, 0) if size and slides else None
