"""`generate` on the stand-in for a GPU: the stock model's values, from graphs."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch
from tests.replay.test_decoding import CLOSE, FAMILIES, IDS, generated, growing, tiny
from tests.support import gpu as stand_in
from tests.support.replaying import twins

slots = pytest.importorskip("kernel_loader.integrations.transformers.attention.slots")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 16)
    with stand_in.as_gpu() as gpu:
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


def test_calls_share_graphs_across_lengths_and_batch_sizes(gpu, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 64)
    stock, ids = tiny("llama"), torch.arange(3, 63).view(4, 15)
    model = patch(copy.deepcopy(stock))
    for _ in range(3):
        assert_as_stock(stock, model, ids[:, :5], 3)
    captures, before = gpu.captures, len(gpu.replays)
    for rows, length in ((3, 11), (4, 2), (3, 15)):
        assert_as_stock(stock, model, ids[:rows, :length], 3)
    assert gpu.captures - captures == 1  # the choice of tokens for three rows
    assert sum("paged_attention" in names for names in gpu.replays[before:]) == 3 * 2
    assert sum("flash_attention" in names for names in gpu.replays[before:]) == 3
    assert len(gpu.pools) == 1


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_steps_of_several_tokens_and_with_no_paged_kernel(family, gpu, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 256)
    stock, ids = tiny(family), torch.arange(3, 64).repeat(2)[None]
    want = generated(stock, ids, 10).sequences
    for has_kernel in (True, False):
        monkeypatch.setattr(slots, "has_paged_kernel", lambda *_, said=has_kernel: said)
        model, gpu.replays = patch(copy.deepcopy(stock)), []
        assert torch.equal(generated(model, ids, 10, prompt_lookup_num_tokens=2).sequences, want)
        assert {"paged_attention" in names for names in gpu.replays} == {has_kernel}


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize("family", ["llama", "mistral", "bart"])
def test_stops_streams_and_the_returned_cache_are_the_stock_ones(family, gpu):
    stock = tiny(family, tie_word_embeddings=False)
    model, tokens = patch(copy.deepcopy(stock)), generated(stock, IDS[1:], 8).sequences[0, -8:]
    for end in (7, 0, 1, 5):
        runs = []
        for each in (model, stock):
            settings = dict(max_new_tokens=8, eos_token_id=int(tokens[end]), streamer=Streamer())
            settings |= dict(suppress_tokens=[2], return_dict_in_generate=True, output_scores=True)
            out = each.generate(IDS[1:], forced_eos_token_id=None, **settings)
            cache = getattr(out.cache, "self_attention_cache", out.cache)
            runs.append((settings["streamer"], out.sequences, out.scores, cache.layers[1].keys))
        assert runs[0][0] == runs[1][0]
        assert_close(runs[0][1:], runs[1][1:], **CLOSE)


def test_a_criterion_of_the_callers_sees_no_extra_step(gpu):
    model, lengths = patch(tiny("llama")), []

    def stops(ids, scores):
        lengths.append(ids.shape[1])
        return torch.tensor([len(lengths) == 6])

    model.generate(IDS[1:], max_new_tokens=9, min_new_tokens=9, stopping_criteria=[stops])
    assert lengths == [*range(7, 13)]


SAMPLING = dict(do_sample=True, top_p=0.9, repetition_penalty=1.3)


@pytest.mark.parametrize("settings", [{}, SAMPLING], ids=["greedy", "sampling"])
def test_a_token_takes_few_launches_few_python_calls_and_no_wait(settings, gpu, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 64)
    models = twins(tiny("llama", num_hidden_layers=4))

    def run(model, count, profile=None):
        torch.manual_seed(0)
        sys.setprofile(profile)
        try:
            return model.generate(IDS[1:], min_new_tokens=count, max_new_tokens=count, **settings)
        finally:
            sys.setprofile(None)

    def calls_in(count):
        files = []
        run(models[0], count, lambda f, event, _: event == "call" and files.append(f.f_code))
        return sum(code.co_filename != stand_in.__file__ for code in files)

    assert torch.equal(run(models[0], 9), run(models[1], 9))
    run(models[0], 2), run(models[0], 2)  # by now the prompt is a graph too
    in_torch_cuda = 5  # two launches, and three questions whether a stream is capturing
    assert (calls_in(12) - calls_in(2)) / 10 + in_torch_cuda < 200

    gpu.replays.clear()
    with gpu.counting_waits() as waits:
        waits.clear()
        run(models[0], 8)
    assert len(gpu.replays) == 2 * 8  # a pass, and the choice of its token
    assert {replays for _, replays in waits} <= {0, 2 * 8}, waits
    names = gpu.replays[2]
    first, second = [place for place, name in enumerate(names) if name == "paged_attention"][1:3]
    assert second - first == 8  # of which attention launches twice


def test_another_stream_and_a_held_cache_get_graphs_of_their_own(gpu):
    stock = tiny("llama")
    model = patch(copy.deepcopy(stock))
    held = [assert_as_stock(stock, model, IDS[1:] + i, 5) for i in range(3)]
    with gpu.stream(stand_in.Stream()):
        assert_as_stock(stock, model, IDS[1:], 5)
    assert len(gpu.pools) == 2
    for i, out in enumerate(held):
        want = generated(stock, IDS[1:] + i, 5)
        assert_close(out.cache.layers[1].values, want.cache.layers[1].values, **CLOSE)


def test_the_cache_is_bounded_and_goes_when_training_begins(gpu):
    stock = tiny("llama")
    model = patch(copy.deepcopy(stock))
    shelf, gpu.memory = vars(model)["_kernel_loader_replay"].shelf, 16 * 10_000
    for rows in (1, 2, 1):
        assert_as_stock(stock, model, IDS[1:].repeat(rows, 1), 4)
        assert 0 < shelf.nbytes <= 10_000
    gpu.memory = 1 << 34
    assert_as_stock(stock, model, IDS[1:] + 1, 12)
    assert any(pool.graphs for pool in gpu.pools)
    model.train()(IDS)
    assert not shelf.nbytes and not any(pool.graphs for pool in gpu.pools)


@pytest.mark.parametrize("free", [0, 10_000])
def test_where_memory_is_short_the_stock_cache_runs(free, gpu):
    stock, gpu.free = tiny("llama"), free
    out = assert_as_stock(stock, patch(copy.deepcopy(stock)), IDS[1:], 14)
    assert out.cache.layers[0].keys.is_contiguous()
