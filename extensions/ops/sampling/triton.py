"""The launches of `sample` in Triton. Their number and grids depend on no tensor's values."""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.ops.sampling import triton_kernels as kernels
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, launch

_BLOCK, _PARTS, _PIVOTS, _ROUNDS = (
    each.value for each in (kernels.BLOCK, kernels.PARTS, kernels.PIVOTS, kernels.ROUNDS)
)


def forward(
    tokens: Tensor,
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
) -> None:
    if not logits.numel():
        return
    rows, width = logits.shape
    blocks = _blocks_of(width)
    parts = -(-width // (_BLOCK * blocks))
    sizes, grid = (width, parts, blocks), (rows * parts,)
    bests, keys = tokens.new_empty(rows * _PARTS), None
    if uniform is not None:
        keys = tokens.new_empty(rows * parts * blocks * _BLOCK, dtype=torch.int32)
    penalties = map(float, (repetition_penalty, presence_penalty, frequency_penalty, temperature))
    uses = _uses(logits, history, banned)
    launch(
        kernels.score, grid, logits, logits, *logits.stride(), uses, keys, bests, *sizes, *penalties
    )
    if uniform is None:
        launch(kernels.take_best, (rows,), logits, bests, tokens, parts)
        return

    def search(floors: Tensor | None, rule: tuple[int, float, float], rounds: int) -> list[Tensor]:
        found = [
            tokens.new_empty(rows * (_ROUNDS + 1)),
            tokens.new_empty(rows * (_ROUNDS + 1) * _PARTS * _PIVOTS, dtype=torch.int32),
            tokens.new_empty(rows * (_ROUNDS + 1) * _PARTS * _PIVOTS, dtype=torch.float32),
        ]
        for each in range(rounds + 1):
            launch(
                kernels.narrow, grid, logits, keys, bests, floors, *found, *sizes, *rule, each,
                num_warps=8,
            )  # fmt: skip
        return found

    least = min(min_tokens_to_keep, width)
    floors, found, rounds = None, None, 0
    if top_k and max(top_k, least) < width:
        found, rounds = search(None, (max(top_k, least), 0.0, -math.inf), _ROUNDS), _ROUNDS
        floors = found[0]
    rule = least, float(top_p), math.log(min_p) if min_p else -math.inf
    if top_p < 1 or min_p:
        found, rounds = search(floors, rule, _ROUNDS), _ROUNDS
    found = found or search(None, rule, 0)
    launch(
        kernels.draw, (rows,), logits, keys, bests, floors, *found, uniform, uniform.stride(0),
        tokens, *sizes, *rule, rounds, num_warps=8, **WITH_ASSERTIONS,
    )  # fmt: skip


def _blocks_of(width: int) -> int:
    """In each part of a row."""
    return int(-(-width // (_BLOCK * _PARTS)))


def _uses(logits: Tensor, history: Tensor | None, banned: Tensor | None) -> Tensor | None:
    """For each token: how often the history has it, and a negative number if it is banned."""
    rows, width = logits.shape
    given = [(history, False), (None if banned is None else banned.expand(rows, -1), True)]
    uses = None
    for ids, bans in given:
        if ids is not None and ids.numel():
            uses = logits.new_zeros(rows, width, dtype=torch.int32) if uses is None else uses
            across = -(-ids.shape[1] // _BLOCK)
            launch(
                kernels.count_uses, (rows * across,), logits, ids, *ids.stride(), ids.shape[1],
                across, uses, width, bans,
            )  # fmt: skip
    return uses
