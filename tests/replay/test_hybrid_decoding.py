"""`generate` on recurrent layers: the stock model's values, and the bits of `replay=False`."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize
from tests.replay.test_decoding import CLOSE, EXACT, IDS, assert_same_run, generated, growing
from tests.support.gpu import as_gpu
from tests.support.hybrids import FAMILIES, tiny
from tests.support.replaying import counting_replays, twins

pytestmark = pytest.mark.filterwarnings("ignore:kernel-loader.*no attention layers")
KINDS = ["qwen3_5_text", "falcon_h1", "mamba2"]  # attention between, beside, and none


@pytest.fixture(autouse=True)
def _small_rooms(monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_replay_with_left_padding_and_beams(family):
    stock = tiny(family)
    models = twins(stock)
    for settings in ({}, {"num_beams": 2})[: 1 + (family in KINDS)]:
        ran = assert_same_run(stock, models, IDS, steps=13, attention_mask=IDS != 0, **settings)
        assert len(ran) >= 6, describe(models[0])


@pytest.mark.parametrize("family", KINDS)
def test_a_returned_cache_serves_later_turns(family, monkeypatch):
    def turns(model):
        result, found = generated(model, IDS[1:], 7), []
        for kept in (lambda c: c, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))):
            ids = torch.cat([result.sequences, IDS[1:, :3]], 1)
            result = generated(model, ids, 3, cache=kept(result.cache))
            found += [result.logits, int(result.cache.get_seq_length())]
        with torch.no_grad():  # with positions from the cache's length
            return found, model(IDS[1:, :1], cache=result.cache).logits

    monkeypatch.setattr(growing, "LEAST_CAPACITY", 64)
    stock = tiny(family)
    with counting_replays() as ran:
        assert_close(turns(patch(copy.deepcopy(stock))), turns(stock), **CLOSE)
    assert len(ran) >= 5


@torch.no_grad()
def test_a_step_with_no_positions_takes_them_from_the_count():
    def steps(model):
        cache = generated(model, IDS[1:], 2).cache
        return [model(IDS[1:, i % 6, None], cache=cache).logits for i in range(8)]

    stock = tiny("qwen3_5_text")
    with counting_replays() as ran:
        assert_close(steps(patch(copy.deepcopy(stock))), steps(stock), **CLOSE)
    assert len(ran) >= 4


@pytest.mark.parametrize("family", KINDS)
def test_drafted_tokens_are_taken_back(family):
    stock, ids = tiny(family), torch.arange(3, 64).repeat(2)[None]
    found = generated(patch(copy.deepcopy(stock)), ids, 8, prompt_lookup_num_tokens=2)
    want = generated(stock, ids, 8, prompt_lookup_num_tokens=2)
    assert_close((found.sequences, found.logits), (want.sequences, want.logits), **CLOSE)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_quantized_steps_replay(family):
    ours, plain = twins(tiny(family), quantize)
    with counting_replays() as ran:
        assert_close(
            generated(ours, IDS[1:], 9).logits, generated(plain, IDS[1:], 9).logits, **EXACT
        )
    assert len(ran) >= 5


@pytest.mark.parametrize("family", KINDS)
def test_steps_run_as_graphs_that_the_next_sequence_reuses(family):
    stock, settings = tiny(family), {"attention_mask": IDS != 0, "num_beams": 2}
    want = generated(stock, IDS, 7, **settings)
    with as_gpu() as gpu:
        model, captures = patch(copy.deepcopy(stock)), []
        for _ in range(2):
            assert_close(generated(model, IDS, 7, **settings).logits, want.logits, **CLOSE)
            captures.append(gpu.captures)
        assert len(gpu.replays) >= 8 and captures[0] == captures[1], describe(model)
