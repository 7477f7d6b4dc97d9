"""Cache writes in plain torch, with no shape that depends on the slots' values."""

import torch
from torch import Tensor

from kernel_loader.extensions.indices import check_values


def kv_cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    blocks, block_size = k_cache.shape[:2]
    check_values(
        (slots >= -1) & (slots < blocks * block_size),
        "slots must each be -1 or a slot that the cache has",
    )
    if len(slots) == 0 or blocks == 0:
        return
    # Indexed writes to one slot may land in any order, so all carry the last token's value. A
    # skipped token repeats the highest slot's write, or, if all skip, slot 0's present value.
    ordered, order = slots.long().sort(stable=True)
    slots = torch.where(slots < 0, ordered[-1], slots)
    source = order[torch.searchsorted(ordered, slots.long(), right=True) - 1]
    where = (slots.clamp(min=0) // block_size, slots.clamp(min=0) % block_size)
    skipped = (slots < 0)[:, None, None]
    values = [torch.where(skipped, c[0, 0], new[source]) for new, c in ((k, k_cache), (v, v_cache))]
    k_cache[where], v_cache[where] = values
