"""`moe_dispatch` in plain torch."""

import torch
from torch import Tensor

from kernel_loader.extensions.indices import check_range


def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    check_range("expert_ids", expert_ids, num_experts, "experts")
    ids = expert_ids.reshape(-1).long()
    counts = ids.new_zeros(num_experts).scatter_add(0, ids, torch.ones_like(ids))
    experts, slots = ids.sort(stable=True)
    places = torch.arange(ids.shape[0], device=ids.device)
    offsets, sources = _starts(counts), slots
    if capacity is not None:
        rank = places - offsets[experts]
        offsets = _starts(counts.clamp(max=capacity))
        places = torch.where(rank < capacity, offsets[experts] + rank, -1)
        sources = slots[rank < capacity]
    positions = torch.empty_like(ids).scatter(0, slots, places).view(expert_ids.shape)
    return x.index_select(0, sources // max(expert_ids.shape[1], 1)), offsets, positions


def _starts(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
