"""Sample calls of `moe_combine`."""

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw

GRAD = ("rows", "weights")


def textbook(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    tokens, choices = (positions >= 0).nonzero().unbind(1)
    terms = rows[positions[tokens, choices]] * weights[tokens, choices, None]
    return terms.new_zeros(len(positions), rows.shape[1]).index_add(0, tokens, terms).to(rows.dtype)


def mixing(name: str, tokens: int, width: int, choices: int, rows: int) -> Case:
    """Random positions: some are dropped, some share a row, and some rows go unused."""

    def make(draw: Draw) -> Arguments:
        positions = draw.integers(-1, rows, tokens, choices)
        return dict(rows=draw(rows, width), positions=positions, weights=draw(tokens, choices))

    return Case(name, make, GRAD)


def _strided(draw: Draw) -> Arguments:
    positions, weights = draw.integers(-1, 9, 2, 7).int().t(), draw(7, 1, dtype=torch.float32)
    return dict(rows=draw(19, 9).t(), positions=positions, weights=weights.expand(7, 2))


def _unused_nan(draw: Draw) -> Arguments:
    rows, weights = draw(3, 20), draw(2, 2)
    rows[0] = weights[1, 0] = torch.nan
    positions = torch.tensor([[1, 2], [-1, 1]], device=draw.device)
    return dict(rows=rows, positions=positions, weights=weights)


CASES = (
    mixing("top_2", 13, 37, 2, 26),
    mixing("top_7", 9, 16, 7, 6),
    mixing("all_dropped", 3, 5, 2, 0),
    mixing("no_tokens", 0, 5, 2, 3),
    Case("strided", _strided, GRAD),
    Case("unused_nan", _unused_nan, GRAD, extreme=True),
)


def probe(call: Call) -> Case:
    return mixing("probe", 6, 8, 2, 5)
