"""The paged cache in plain torch, with no shape that depends on the values of the indices."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.ops.attention.cache_indices import (
    BAD_BLOCK,
    BAD_LENGTH,
    BAD_SLOT,
    SHORT_LENGTH,
    require,
)
from kernel_loader.extensions.ops.attention.dense import Geometry
from kernel_loader.extensions.ops.attention.reference import attend


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    check_indices: bool,
    **options: Any,
) -> Tensor:
    if q.numel() == 0:
        shape = (*q.shape[:3], v_cache.shape[3])
        return zeros_from(shape, q.dtype, q, k_cache, v_cache, *options.values())
    blocks, block_size = k_cache.shape[:2]
    room = block_table.shape[1] * block_size
    real = torch.arange(room, device=q.device) < seq_lens[:, None]
    used, exists = real[:, ::block_size], (block_table >= 0) & (block_table < blocks)
    conditions = {
        BAD_LENGTH: (seq_lens >= 0) & (seq_lens <= room),
        SHORT_LENGTH: (seq_lens == 0) | (seq_lens >= q.shape[1]),
        BAD_BLOCK: exists | ~used,
    }
    require(conditions, seq_lens, check_indices)
    table = block_table.where(used & exists, 0)
    if blocks == 0:
        table, real = table[:, :0], real[:, :0]
    seen, left = real, (options.get("window") or (-1, -1))[0]
    if left >= 0:  # blocks that no query sees may have been freed
        oldest = seq_lens[:, None].long() - q.shape[1] - left
        seen = real & (torch.arange(real.shape[1], device=q.device) >= oldest)
    k, v = (
        cache[table].flatten(1, 2).masked_fill(~seen[:, :, None, None], 0)
        for cache in (k_cache, v_cache)
    )
    geometry = Geometry(q.shape[1], k.shape[1], q.device, real.new_ones(q.shape[:2]), real)
    with without_autocast(q.device.type):
        return attend(q, k, v, geometry, causal=True, **options)[0]


def kv_cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, check_indices: bool
) -> None:
    blocks, block_size = k_cache.shape[:2]
    allowed = (slots >= -1) & (slots < blocks * block_size)
    require({BAD_SLOT: allowed}, slots, check_indices)
    if len(slots) == 0 or blocks == 0:
        return
    slots = slots.where(allowed, -1)
    # Indexed writes to one slot may land in any order, so all carry the last token's value. A
    # skipped token repeats the highest slot's write, or, if all skip, slot 0's present value.
    ordered, order = slots.long().sort(stable=True)
    slots = torch.where(slots < 0, ordered[-1], slots)
    source = order[torch.searchsorted(ordered, slots.long(), right=True) - 1]
    where = (slots.clamp(min=0) // block_size, slots.clamp(min=0) % block_size)
    skipped = (slots < 0)[:, None, None]
    values = [torch.where(skipped, c[0, 0], new[source]) for new, c in ((k, k_cache), (v, v_cache))]
    k_cache[where], v_cache[where] = values
