"""Sample calls of `moe_dispatch`."""

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw


def textbook(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.full(expert_ids.shape, -1, device=x.device)
    tokens: list[int] = []
    offsets = [0]
    for expert in range(num_experts):
        for token, choice in (expert_ids == expert).nonzero().tolist()[:capacity]:
            positions[token, choice] = len(tokens)
            tokens.append(token)
        offsets.append(len(tokens))
    return x[positions.new_tensor(tokens)], positions.new_tensor(offsets), positions


def routing(
    name: str, tokens: int, width: int, choices: int, experts: int, capacity: int | None = None
) -> Case:
    def make(draw: Draw) -> Arguments:
        ids = draw.integers(0, experts, tokens, choices)
        return dict(x=draw(tokens, width), expert_ids=ids, num_experts=experts, capacity=capacity)

    return Case(name, make, ("x",))


def _strided(draw: Draw) -> Arguments:
    ids = draw.integers(0, 3, 2, 7).int().t()
    return dict(x=draw(19, 7).t(), expert_ids=ids, num_experts=3)


CASES = (
    routing("top_2", 13, 37, 2, 4),
    routing("capacity", 11, 16, 5, 6, capacity=7),
    routing("idle_experts", 2, 5, 1, 9),
    routing("all_dropped", 3, 5, 2, 2, capacity=0),
    routing("no_tokens", 0, 5, 2, 3),
    Case("strided", _strided, ("x",)),
)


def probe(call: Call) -> Case:
    return routing("probe", 6, 8, 2, 3, 3 if "capacity" in call.options else None)
