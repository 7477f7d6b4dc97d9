"""`generate` on the stand-in for a GPU: the stock model's values, from graphs."""

import copy

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch
from tests.replay.test_decoding import CLOSE, FAMILIES, IDS, generated, growing, tiny
from tests.support.gpu import as_gpu


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 16)
    with as_gpu() as gpu:
        yield gpu


def assert_as_stock(stock, model, ids, steps=9, **settings):
    found, want = (generated(m, ids, steps, **settings) for m in (model, stock))
    assert_close((found.sequences, found.logits), (want.sequences, want.logits), **CLOSE)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_run_as_graphs_with_padding_and_beams_as_the_cache_grows(family, gpu):
    stock, ids = tiny(family), torch.cat([IDS, IDS[1:] + 1])
    model, mask = patch(copy.deepcopy(stock)), ids != 0
    mask[2, 3] = False
    for steps, settings in ((18, {}), (8, {"attention_mask": mask, "num_beams": 2})):
        before = len(gpu.replays)
        assert_as_stock(stock, model, ids.clamp(min=not settings), steps, **settings)
        assert len(gpu.replays) - before >= steps // 2, describe(model)
