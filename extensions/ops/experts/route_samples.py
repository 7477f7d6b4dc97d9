"""The independent formula and sample calls of `moe_route`."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.ops.experts import MOE_ROUTE


def textbook(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    powers = (wide - wide.amax(1, keepdim=True)).exp()
    scores = (
        powers / powers.sum(1, keepdim=True) if scoring == "softmax" else 1 / (1 + (-wide).exp())
    )
    size, chosen = logits.shape[1] // groups, []
    for ranks in (scores if bias is None else scores + bias).detach().cpu():
        row = [*map(float, ranks)]  # torch 2.6 has no `tolist` under `jvp`
        worth = [sum(sorted(row[g * size : (g + 1) * size])[-2:]) for g in range(groups)]
        best = sorted(range(groups), key=worth.__getitem__, reverse=True)[:top_groups]
        allowed = [expert for expert in range(len(row)) if expert // size in best]
        chosen.append(sorted(allowed, key=row.__getitem__, reverse=True)[:top_k])
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).view(-1, top_k)
    weights = scores.gather(1, ids)
    weights = weights / weights.sum(1, keepdim=True) if normalize else weights
    return (scale * weights).to(logits.dtype), ids


def router(name: str, tokens: int, experts: int, bias: bool = False, **settings: Any) -> Case:
    def make(draw: Draw) -> Arguments:
        more = {"bias": draw(experts, std=0.2, dtype=torch.float32)} if bias else {}
        return dict(logits=draw(tokens, experts), **settings, **more)

    return Case(name, make, ["logits"])


def _strided_ties(draw: Draw) -> Arguments:
    return dict(logits=draw(9, 4).round().t(), top_k=5, bias=draw(1).expand(9))


_GROUPED: dict[str, Any] = dict(
    scoring="sigmoid", groups=8, top_groups=4, normalize=True, scale=2.5
)
MOE_ROUTE.samples(
    (
        router("softmax", 5, 13, top_k=3),
        router("normalized", 3, 32, top_k=8, normalize=True),
        router("grouped", 6, 40, True, top_k=6, **_GROUPED),
        router("every_expert", 2, 3, top_k=3, scoring="sigmoid"),
        router("no_tokens", 0, 4, top_k=2),
        Case("strided_ties", _strided_ties, ["logits"]),
    ),
    formula=textbook,
    benchmarks=[
        Benchmark(router(f"grouped_{tokens}", tokens, 256, True, top_k=8, **_GROUPED))
        for tokens in (1, 256)
    ],
)
