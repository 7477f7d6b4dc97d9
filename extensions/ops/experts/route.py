"""The formula, checks, launch and gradient of `moe_route`."""

from typing import Any, Literal

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, Finite, check_dtype
from kernel_loader.extensions.core.rows import widened
from kernel_loader.extensions.ops.experts import MOE_ROUTE

_TINY = 1e-20  # so that scores of 0 give weights of 0


@MOE_ROUTE.reference
def moe_route(
    logits: Tensor,
    top_k: int,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = False,
    scale: Finite = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids of each token's `top_k` experts, the best first.

    `logits` is `(tokens, experts)`, and `scoring` is `"softmax"` or `"sigmoid"`. A tie goes to the
    lower id.

    - `bias` is added to the scores for the choice, but not to the weights.
    - `groups` splits the experts into runs. Only the `top_groups` runs whose two best scores add up
      to most can be chosen.
    - `normalize` divides the chosen scores by their sum. `scale` then multiplies them.
    """
    wide = widened(logits)
    scores = _scores(wide, scoring)
    ranks = scores if bias is None else scores + bias.detach().to(scores.dtype)
    if top_groups < groups:
        by_group = ranks.unflatten(1, (groups, -1))
        best = _highest(by_group.topk(2).values.sum(-1), top_groups)
        is_out = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter(1, best, False)
        ranks = by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    elif bias is None:
        ranks = wide  # whose order the scores may round away
    ids = _highest(ranks, top_k)
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(1, keepdim=True) + _TINY)
    return (weights * scale).to(logits.dtype), ids


def _scores(logits: Tensor, scoring: str) -> Tensor:
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def _highest(values: Tensor, count: int) -> Tensor:
    """Of equal ones the first, which `topk` does not promise."""
    return values.detach().sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()


@MOE_ROUTE.check
def _check(logits: Tensor, top_k: int, bias: Tensor | None, groups: int, top_groups: int) -> None:
    check_dtype("logits", logits, FLOAT_DTYPES)
    if logits.dim() != 2:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it must be (tokens, experts)")
    experts = logits.shape[1]
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups is {top_groups}; it must be from 1 to groups, {groups}")
    if experts % groups or (top_groups < groups and experts < 2 * groups):
        raise ValueError(f"groups is {groups}; it must split the {experts} experts by 2 or more")
    most = experts // groups * top_groups
    if not 1 <= top_k <= most:
        raise ValueError(f"top_k is {top_k}; it must be from 1 to {most}")
    if bias is not None:
        check_dtype("bias", bias, (logits.dtype, torch.float32, torch.bfloat16, torch.float16))
        if bias.shape != (experts,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({experts},)")


@MOE_ROUTE.outputs("weights", "expert_ids")
def _chosen(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


@MOE_ROUTE.gradient
def _gradient(
    kernels: Any,
    grad_weights: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    expert_ids: Tensor,
    scoring: str,
    normalize: bool,
    scale: float,
) -> dict[str, Tensor]:
    scores, grads = _scores(widened(logits), scoring), widened(grad_weights) * scale
    if normalize:
        chosen = scores.gather(1, expert_ids)
        total = chosen.sum(1, keepdim=True) + _TINY
        grads = (grads - (grads * chosen).sum(1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter(1, expert_ids, grads) * scores
    others = spread.sum(1, keepdim=True) if scoring == "softmax" else spread
    found = {"logits": spread - others * scores}
    return found if bias is None else found | {"bias": torch.zeros_like(bias)}
