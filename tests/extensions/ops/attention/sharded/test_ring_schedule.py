"""The schedule of attention over a split sequence, for more ranks than a test can start."""

import random

import pytest
import torch

from kernel_loader.extensions.ops.attention.dense import Geometry
from kernel_loader.extensions.ops.attention.sharded.schedule import Band, schedule_for, shards


def schedules(queries, keys, ranks, causal=False, window=None):
    band = Band.of(queries, keys, causal, window)
    return [schedule_for(queries, keys, band, ranks, rank) for rank in range(ranks)]


def visible(queries, keys, causal=False, window=None):
    mask = Geometry(queries, keys, torch.device("cpu")).visible(causal, window)
    return torch.ones(queries, keys, dtype=torch.bool) if mask is None else mask[0, 0]


def length(part):
    return part.stop - part.start


def scores_of(block):
    return visible(length(block.rows), length(block.keys), **block.options)


@pytest.mark.parametrize("seed", range(2))
def test_each_visible_score_is_computed_once_and_each_send_is_awaited(seed):
    draw = random.Random(seed)
    for _ in range(40):
        ranks, queries = draw.randint(1, 9), draw.choice([0, 1, draw.randint(2, 70)] + [48] * 2)
        keys = draw.choice([0, queries, queries, draw.randint(1, 70), draw.randint(1, 70)])
        sides = [draw.choice([-1, 0, draw.randint(1, 50)]) for _ in range(2)]
        options = {"causal": draw.random() < 0.5, "window": draw.choice([None, tuple(sides)])}
        found, counts = schedules(queries, keys, ranks, **options), torch.zeros(queries, keys)
        assert len({(own.held, own.worked, len(own.steps)) for own in found}) == 1
        worked = [[i for span in spans for i in span] for spans in found[0].worked]
        assert sorted(i for rows in worked for i in rows) == list(range(queries))

        for steps in zip(*(own.steps for own in found), strict=True):
            for rank, step in enumerate(steps):
                borrowed = [p for other in steps for p in other.used if p.owner == rank != p.user]
                assert list(step.lent) == borrowed
                for piece in step.used:
                    held = shards(keys, ranks)[piece.owner][piece.keys]
                    for block in piece.blocks:
                        scores, columns = scores_of(block), held[block.keys]
                        assert scores.any(0).all() and scores.any(1).all()
                        assert options["window"] or "window" not in block.options
                        counts[worked[rank][block.rows], columns.start : columns.stop] += scores
        want = visible(queries, keys, **options)
        assert torch.equal(counts, want.float()), (queries, keys, ranks, options)
        assert Band.of(queries, keys, **options).pairs(range(queries), range(keys)) == want.sum()


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("causal", [False, True])
def test_every_step_gives_all_ranks_the_same_work_and_few_keys(ranks, causal):
    tokens = 96 * ranks
    found = schedules(tokens, tokens, ranks, causal)
    for steps in zip(*(own.steps for own in found), strict=True):
        work = [sum(int(scores_of(b).sum()) for p in step.used for b in p.blocks) for step in steps]
        assert max(work) <= 1.05 * min(work)
        for step in steps:
            assert sum(length(p.keys) for p in step.used if p.owner != p.user) <= tokens / 8


def test_a_short_window_moves_only_its_own_width():
    for rank, own in enumerate(schedules(4096, 4096, 8, causal=True, window=(100, 0))):
        assert own.worked == own.held
        lent = [(piece.user, piece.keys) for step in own.steps for piece in step.lent]
        assert lent == [(rank + 1, slice(412, 512))] * (rank < 7)
