"""The independent formula, sample calls and benchmarks of `sample`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import (
    KERNEL_DTYPES,
    Arguments,
    Benchmark,
    Case,
    Draw,
)
from kernel_loader.extensions.ops.sampling import SAMPLE


def textbook(
    logits: Tensor,
    uniform: Tensor | None = None,
    history: Tensor | None = None,
    banned: Tensor | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    **filters: Any,
) -> Tensor:
    tokens = []
    for row, scores in enumerate(logits.detach().to("cpu", torch.float64, copy=True)):
        for token, uses in Counter([] if history is None else history[row].tolist()).items():
            if 0 <= token < len(scores):
                scores[token] *= repetition_penalty ** (1 if scores[token] < 0 else -1)
                scores[token] -= presence_penalty + uses * frequency_penalty
        for token in [] if banned is None else banned.tolist():
            if 0 <= token < len(scores):
                scores[token] = -math.inf
        if uniform is None:
            tokens.append(int(scores.argmax()))
        else:
            reached = chances(scores, **filters).cumsum(0)
            tokens.append(int((reached <= float(uniform[row]) * reached[-1]).sum()))
    return torch.tensor(tokens, dtype=torch.int64, device=logits.device)


def chances(
    scores: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
) -> Tensor:
    """Of one row. Each filter keeps some number of the best tokens; of equals, the later."""
    ranked = len(scores) - 1 - scores.flip(0).argsort(descending=True, stable=True)
    best = scores[ranked] / temperature
    if top_k:
        best = best[best >= best[: max(top_k, min_tokens_to_keep)][-1]]
    shares = best.softmax(0)
    in_nucleus = int((shares.cumsum(0) - shares < top_p).sum()) if top_p < 1 else len(best)
    kept = max(min(in_nucleus, int((shares >= min_p * shares[0]).sum())), min_tokens_to_keep)
    return torch.zeros_like(scores).index_put((ranked[: len(best)][:kept],), best[:kept].softmax(0))


def sample_case(
    name: str,
    logits: tuple[int, int] | Callable[[Draw], Tensor],
    drawn: bool = True,
    history: int = 0,
    banned: int = 0,
    dtypes: Sequence[str] = ("float32",),
    extreme: bool = False,
    **options: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        scores = logits(draw) if callable(logits) else draw(*logits, std=3)
        (rows, tokens), arguments = scores.shape, {"logits": scores}
        if drawn:
            arguments["uniform"] = draw.integers(0, 2**24, rows).float() / 2**24
        if history:  # with some ids that name no token
            arguments["history"] = draw.integers(-2, tokens + 2, rows, history)
        if banned:
            arguments["banned"] = draw.integers(-2, tokens + 2, banned).int()
        return arguments | options

    return Case(name, make, dtypes=dtypes, extreme=extreme)


def _ties(draw: Draw) -> Tensor:
    return draw(12, 2100).round()


def _not_finite(draw: Draw) -> Tensor:
    logits = draw(4, 300)
    logits[0] = logits[2:, 23] = -math.inf
    logits[1:, 7], logits[3, 280:] = math.inf, math.nan
    return logits


_PENALTIES: Arguments = {
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.2,
}
_FILTERS: Arguments = {"temperature": 1.7, "top_k": 30, "top_p": 0.83, "min_p": 0.07}
_CASES = (
    sample_case("greedy", (5, 531), drawn=False, dtypes=KERNEL_DTYPES),
    sample_case("greedy_penalized", (12, 70), drawn=False, history=90, banned=20, **_PENALTIES),
    sample_case("drawn", lambda draw: draw(531, 12).t()),
    sample_case(
        "everything",
        (12, 1100),
        history=900,
        banned=200,
        dtypes=KERNEL_DTYPES,
        **_PENALTIES,
        **_FILTERS,
    ),
    sample_case("top_p_ties", _ties, top_p=0.613),
    sample_case("top_k_ties", _ties, top_k=700),
    sample_case("tokens_kept", _ties, temperature=4.0, top_p=0.0, min_tokens_to_keep=40),
    sample_case("greedy_not_finite", _not_finite, drawn=False, extreme=True),
    sample_case("one_token", (3, 1), **_FILTERS),
    sample_case("no_rows", (0, 9)),
)
_CHAT: Arguments = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_TIMED = (
    sample_case("greedy, 1 x 49152", (1, 49152), drawn=False),
    sample_case("no filter, 1 x 49152", (1, 49152)),
    sample_case("top-p, 1 x 151936", (1, 151936), top_p=0.9),
    sample_case("top-p when flat, 1 x 49152", lambda draw: draw(1, 49152, std=0.1), top_p=0.9),
    sample_case("penalty, top-k and top-p, 8 x 128256", (8, 128256), history=512, **_CHAT),
)
SAMPLE.samples(_CASES, formula=textbook, benchmarks=[*map(Benchmark, _TIMED)])
