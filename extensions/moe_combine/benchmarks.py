"""The benchmark rows of `moe_combine`, beside an index and a sum in torch."""

from torch import Tensor

from kernel_loader.extensions.case import Arguments, Draw
from kernel_loader.extensions.moe import samples
from kernel_loader.extensions.moe_combine.cases import GRAD


def _make(draw: Draw) -> Arguments:
    experts = samples.chosen_experts(draw)
    positions = experts.flatten().argsort(stable=True).argsort().view_as(experts)
    rows = draw(experts.numel(), samples.WIDTH)
    return dict(rows=rows, positions=positions, weights=draw(*experts.shape).softmax(-1))


def _torch(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    chosen: Tensor = rows.index_select(0, positions.flatten()).unflatten(0, positions.shape)
    return (chosen * weights[..., None]).sum(1)


BENCHMARKS = samples.benchmarks("moe_combine", _make, GRAD, _torch)
