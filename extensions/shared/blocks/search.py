"""Which of several grids fits a group of weights best. A grid holds `scale * code + least`.

Groups are float32 (..., values), and their candidate grids are (..., candidates).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.shared.blocks.kernels import kernels_for


class Grids(NamedTuple):
    scales: Tensor
    leasts: Tensor | None
    low: int  # the range of the codes
    high: int

    def codes(self, groups: Tensor) -> Tensor:
        """Of the nearest points, as floats."""
        above = groups if self.leasts is None else groups - self.leasts
        return (above * inverse(self.scales)).clamp_(self.low, self.high).round_()


def inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num(0, 0, 0)


def best_of(groups: Tensor, importance: Tensor, grids: Grids) -> Tensor:
    """The place of the grid with the least squared error, weighted by importance: (..., 1)."""
    chosen = groups.new_empty((*groups.shape[:-1], 1), dtype=torch.int64)
    _search(groups, importance, grids, chosen, None)
    return chosen


def best_fit(groups: Tensor, importance: Tensor, grids: Grids) -> Grids:
    """The best grid, after each has been fitted to its own codes by least squares."""
    fitted = groups.new_empty((*groups.shape[:-1], 2))
    _search(groups, importance, grids, None, fitted)
    leasts = None if grids.leasts is None else fitted[..., 1:]
    return grids._replace(scales=fitted[..., :1], leasts=leasts)


def _search(
    groups: Tensor, importance: Tensor, grids: Grids, chosen: Tensor | None, fitted: Tensor | None
) -> None:
    tensors = dict(values=groups, importance=importance, scales=grids.scales, leasts=grids.leasts)
    rows: dict[str, Any] = {
        name: None if each is None else each.flatten(0, -2).contiguous()
        for name, each in {**tensors, "chosen": chosen, "fitted": fitted}.items()
    }
    if kernels := kernels_for(groups):
        kernels.search(**rows, low=grids.low, high=grids.high)
        return
    # Enough to stay in a CPU's cache, or to keep a GPU busy.
    count = (1 << 18 if groups.is_cpu else 1 << 23) // (groups.shape[-1] * grids.scales.shape[-1])
    for first in range(0, len(rows["values"]), count):
        some: dict[str, Any] = {
            name: None if each is None else each[first : first + count]
            for name, each in rows.items()
        }
        _search_in_torch(**some, low=grids.low, high=grids.high)


def _search_in_torch(
    values: Tensor,
    importance: Tensor,
    scales: Tensor,
    leasts: Tensor | None,
    low: int,
    high: int,
    chosen: Tensor | None,
    fitted: Tensor | None,
) -> None:
    """As search.cpp. The dimensions are groups, candidates and values."""

    def summed(terms: Tensor) -> Tensor:
        return (terms * importance[:, None]).sum(-1, keepdim=True)

    x = values[:, None] if leasts is None else values[:, None] - leasts[..., None]
    codes = Grids(scales[..., None], None, low, high).codes(x)
    rest = x - codes * scales[..., None]
    if chosen is not None:
        chosen.copy_(summed(rest.square()).argmin(1))
        return
    assert fitted is not None
    mean_code = mean_rest = rest.new_zeros(())
    if leasts is not None:
        share = inverse(importance.sum(-1))[:, None, None]
        mean_code, mean_rest = summed(codes) * share, summed(rest) * share
        codes, rest = codes - mean_code, rest - mean_rest
    spread, shared = summed(codes.square()), summed(codes * rest)
    step = torch.where(spread > 2**-16 * importance.amax(-1)[:, None, None], shared / spread, 0)
    best = (summed(rest.square()) - step * shared).argmin(1)
    fitted[:, :1] = (scales + step[..., 0]).gather(1, best)
    if leasts is not None:
        fitted[:, 1:] = (leasts + (mean_rest - step * mean_code)[..., 0]).gather(1, best)
