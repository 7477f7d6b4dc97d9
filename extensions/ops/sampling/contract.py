"""The formula, checks and output of `sample`.

Features: empty.

A draw lays the kept tokens side by side in the order of their ids, and takes the one at `uniform`.
The steps of float32 are wider than a large vocabulary's rarest tokens. A cut through equal scores
keeps as many as transformers does, and of those the highest ids.
"""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, INDEX_DTYPES, Finite, check_dtype
from kernel_loader.extensions.core.call import Facts, Growth
from kernel_loader.extensions.core.indices import check_values
from kernel_loader.extensions.core.rows import widened
from kernel_loader.extensions.ops.sampling import SAMPLE

_MOST_TOKENS = 2**30
_LEAST_DIVISOR = torch.finfo(torch.float32).tiny


@SAMPLE.reference
def sample(
    logits: Tensor,
    uniform: Tensor | None = None,
    history: Tensor | None = None,
    banned: Tensor | None = None,
    repetition_penalty: Finite = 1.0,
    presence_penalty: Finite = 0.0,
    frequency_penalty: Finite = 0.0,
    temperature: Finite = 1.0,
    top_k: int = 0,
    top_p: Finite = 1.0,
    min_p: Finite = 0.0,
    min_tokens_to_keep: int = 1,
) -> Tensor:
    """Chooses a token for each row of `logits`, in the order of transformers' processors.

    - `uniform` has a number from 0 to below 1 for each row, best in float64. With `None`, the
      choice is `argmax` after the penalties and bans.
    - `history` is `(rows, any length)`, and names the penalized tokens. Pad it with -1.
    - `repetition_penalty` divides such a logit, or multiplies it if it is negative.
      `presence_penalty` is then subtracted once, and `frequency_penalty` once for each occurrence.
    - `banned` lists the tokens that no row may take.
    - `temperature`, `top_k`, `top_p`, `min_p` and `min_tokens_to_keep` are those of transformers.

    A row with NaN, with `+inf`, or with no token left is a `ValueError`, or an assertion on a GPU.
    """
    if logits.numel() == 0:
        return _tokens(logits)
    scores = widened(logits.detach())
    if history is not None:
        uses = _uses(history, scores)
        lowered = torch.where(scores < 0, scores * repetition_penalty, scores / repetition_penalty)
        scores = scores.where(uses == 0, lowered - presence_penalty - frequency_penalty * uses)
    if banned is not None:
        scores = scores.masked_fill(_uses(banned[None], scores[:1]) > 0, -math.inf)
    if uniform is None:
        return scores.argmax(1)
    check_values((uniform >= 0) & (uniform < 1), "uniform must be at least 0 and below 1")
    scores = scores / temperature
    check_values(scores < math.inf, "logits has a row with NaN or +inf, so nothing can be drawn")
    check_values(scores.amax(1) > -math.inf, "logits has a row whose tokens are all -inf or banned")
    return _draw(_weights(scores, top_k, top_p, min_p, min_tokens_to_keep), uniform.detach())


def _uses(ids: Tensor, scores: Tensor) -> Tensor:
    """How often each row of ids names each token."""
    is_token = (ids >= 0) & (ids < scores.shape[1])
    places = ids.long().where(is_token, 0)
    return torch.zeros_like(scores).scatter_add(1, places, is_token.to(scores.dtype))


def _weights(scores: Tensor, top_k: int, top_p: float, min_p: float, least: int) -> Tensor:
    """In proportion to each token's chance."""
    if top_k > 0 and max(top_k, least) < scores.shape[1]:
        last = scores.topk(max(top_k, least)).values[:, -1:]
        scores = scores.masked_fill(scores < last, -math.inf)
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    dropped = weights < min_p
    if top_p < 1 or least > 1:
        rising, order = scores.sort(dim=1, stable=True)
        in_order = dropped.gather(1, order)
        if top_p < 1:
            in_order = in_order | (rising.softmax(1).cumsum(1) <= 1 - top_p)
        from_top = torch.ones_like(order).cumsum(1).flip(1)
        dropped = dropped.scatter(1, order, in_order & (from_top > least))
    return weights.masked_fill(dropped, 0)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    dtype = torch.float64 if weights.is_cpu or weights.is_cuda else torch.float32
    # A parallel scan's rounding may rise at a token that has no weight.
    reached = weights.cumsum(1, dtype=dtype).masked_fill(weights == 0, 0)
    total = reached.amax(1, keepdim=True)
    is_past = (reached > uniform[:, None].to(dtype) * total) | (reached == total)
    return is_past.to(torch.uint8).argmax(1)


@SAMPLE.check
def _check(
    logits: Tensor,
    uniform: Tensor | None,
    history: Tensor | None,
    banned: Tensor | None,
    repetition_penalty: float,
    presence_penalty: float,
    frequency_penalty: float,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    min_tokens_to_keep: int,
) -> Facts:
    _check_tensors(logits, uniform, history, banned)
    for name, value, holds, rule in (
        ("repetition_penalty", repetition_penalty, repetition_penalty >= _LEAST_DIVISOR, "above 0"),
        ("temperature", temperature, temperature >= _LEAST_DIVISOR, "above 0"),
        ("top_k", top_k, 0 <= top_k < 2**63, "a count of tokens, or 0 for all"),
        ("top_p", top_p, 0 <= top_p <= 1, "from 0 to 1"),
        ("min_p", min_p, 0 <= min_p <= 1, "from 0 to 1"),
        ("min_tokens_to_keep", min_tokens_to_keep, 1 <= min_tokens_to_keep < 2**63, "1 or more"),
    ):
        if not holds:
            raise ValueError(f"{name} is {value}; it must be {rule}")
    if history is None and (repetition_penalty != 1 or presence_penalty or frequency_penalty):
        raise ValueError("history is None, but a penalty needs the tokens that it applies to")
    growth = None if history is None else Growth({"history": 1}, 0, 2**62)
    return Facts(["empty"] if logits.numel() == 0 else [], growth=growth)


def _check_tensors(
    logits: Tensor, uniform: Tensor | None, history: Tensor | None, banned: Tensor | None
) -> None:
    check_dtype("logits", logits, FLOAT_DTYPES)
    if logits.dim() != 2 or (logits.shape[0] and not 0 < logits.shape[1] <= _MOST_TOKENS):
        shape = tuple(logits.shape)
        raise ValueError(f"logits has shape {shape}; it must be (rows, 1 to 2**30 tokens)")
    rows = logits.shape[0]
    if uniform is not None:
        check_dtype("uniform", uniform, (torch.float32, torch.float64))
        if uniform.dim() != 1 or uniform.shape[0] != rows:
            raise ValueError(f"uniform has shape {tuple(uniform.shape)}; it must be ({rows},)")
    if history is not None:
        check_dtype("history", history, INDEX_DTYPES)
        if history.dim() != 2 or history.shape[0] != rows:
            shape = tuple(history.shape)
            raise ValueError(f"history has shape {shape}; it must be ({rows}, any length)")
    if banned is not None:
        check_dtype("banned", banned, INDEX_DTYPES)
        if banned.dim() != 1:
            raise ValueError(f"banned has shape {tuple(banned.shape)}; it must have one dimension")


@SAMPLE.outputs("tokens")
def _tokens(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:1], dtype=torch.int64)
