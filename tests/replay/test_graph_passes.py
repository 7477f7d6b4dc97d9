"""Encoders and prompts on the stand-in for a GPU, padded to the sizes that share graphs."""

import copy

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch
from kernel_loader._replay.buckets import rows_for, sizes_for
from tests.replay.test_decoding import CLOSE, tiny
from tests.support.gpu import as_gpu

transformers = pytest.importorskip("transformers")

BERT = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
SIZES = [(4, 16), (4, 16), (4, 16), (3, 5), (4, 1), (3, 13)]


@pytest.fixture
def gpu():
    with as_gpu() as gpu, torch.no_grad():
        yield gpu


def encoder(family, head="", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **BERT, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def batches(sizes, masked):
    for seed, (rows, length) in enumerate(sizes):
        ids = torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(seed))
        mask = torch.arange(length) <= (ids[:, :1] % length)
        yield {"input_ids": ids} | ({"attention_mask": mask.long()} if masked else {})


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", ""), ("roberta", "ForMaskedLM"), ("bert", "ForQuestionAnswering")],
)
def test_an_encoder_has_one_graph_for_a_bucket(family, head, gpu):
    stock = encoder(family, head)
    model, calls = patch(copy.deepcopy(stock)), [*batches(SIZES, True), *batches(SIZES[3:], False)]
    found = [model(**given) for given in calls]
    assert (gpu.captures, len(gpu.replays)) == (1, 2 + 6), describe(model)
    for given, out in zip(calls, found, strict=True):
        assert_close(dict(out), dict(stock(**given)), **CLOSE)
        assert all(each.is_contiguous() for each in out.values())


def test_no_padding_passes_the_last_position(gpu):
    stock = encoder("bert", max_position_embeddings=20)
    model = patch(copy.deepcopy(stock))
    for given in batches([(1, 18)] * 4, True):
        assert_close(dict(model(**given)), dict(stock(**given)), **CLOSE)
    assert gpu.captures == 1


@pytest.mark.filterwarnings("ignore:.*compute attention themselves")
def test_an_encoder_that_padding_would_change_is_not_padded(gpu):
    stock = encoder("convbert", embedding_size=16, head_ratio=1, conv_kernel_size=3)
    model = patch(copy.deepcopy(stock))
    for given in batches(SIZES, False):
        assert_close(dict(model(**given)), dict(stock(**given)), **CLOSE)


@pytest.mark.parametrize(
    ("family", "settings", "masked"),
    [
        ("llama", {"logits_to_keep": 1}, False),
        ("gpt2", {"use_cache": False}, True),
        ("gemma2", {}, True),
    ],
)
def test_a_prompt_has_one_graph_for_a_bucket(family, settings, masked, gpu):
    stock = tiny(family, sliding_window=17) if family == "gemma2" else tiny(family)
    model = patch(copy.deepcopy(stock))
    for given in batches([(4, 15)] * 3 + SIZES[3:], masked):
        found, want = (dict(each(**given, **settings)) for each in (model, stock))
        for out in (found, want) if "cache" in want else ():
            assert type(out["cache"]) is transformers.DynamicCache
            out["cache"] = [(layer.keys, layer.values) for layer in out["cache"].layers]
        assert_close(found, want, **CLOSE)
    assert (gpu.captures, len(gpu.replays)) == (1, 2 + 3), describe(model)


def test_a_decoder_that_looks_ahead_is_not_padded(gpu):
    stock = tiny("llama", is_causal=False)
    model = patch(copy.deepcopy(stock))
    for given in batches(SIZES, False):
        assert_close(model(**given).logits, stock(**given).logits, **CLOSE)
    assert "not plainly causal" in describe(model)


def test_buckets_are_few_and_waste_little():
    assert len({rows_for(batch) for batch in range(1, 65)}) == 13
    for batch in range(1, 70, 3):
        for length in range(16, 3000, 37):
            rows, width = sizes_for(batch, length)
            assert rows >= batch and width >= length
            assert rows * width <= max(512, 1.25**2 * batch * length)
