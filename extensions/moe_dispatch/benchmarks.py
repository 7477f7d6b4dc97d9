"""The benchmark rows of `moe_dispatch`, beside a sort and an index in torch."""

import torch
from torch import Tensor

from kernel_loader.extensions.case import Arguments, Draw
from kernel_loader.extensions.moe import samples


def _make(draw: Draw) -> Arguments:
    x = draw(samples.TOKENS, samples.WIDTH)
    return dict(x=x, expert_ids=samples.chosen_experts(draw), num_experts=samples.EXPERTS)


def _torch(x: Tensor, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    experts, slots = expert_ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=x.device))
    positions = slots.argsort().view_as(expert_ids)
    return x.index_select(0, slots // expert_ids.shape[1]), offsets, positions


BENCHMARKS = samples.benchmarks("moe_dispatch", _make, ("x",), _torch)
