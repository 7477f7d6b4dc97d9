"""Flattened batches: each document gives what it gives alone."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers import patch, register  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402
from tests.support.dropins import OURS, assert_near, exact_attention  # noqa: E402

LENGTHS = (9, 1, 7)


def attention(*args, **keywords):
    register()
    return transformers.AttentionInterface()["kernel_loader"](*args, **keywords)[0]


def documents(lengths=LENGTHS):
    return [torch.randint(3, 64, (length,)) for length in lengths]


def flattened(texts, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    return collate([{"input_ids": text} for text in texts])


def alone(model, texts):
    return torch.cat([model(text[None]).logits for text in texts], 1)


def ends(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def assert_packed(served):
    calls = [call for call in served if call.extension.startswith("flash_attention")]
    assert calls and {(call.extension, call.args[0].dim()) for call in calls} == {(OURS, 3)}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    ("by_lengths", "by_positions", "use_cache"),
    [(True, True, True), (True, False, True), (True, True, False), (False, True, False)],
)
def test_a_flattened_batch_is_a_packed_call(served, family, by_lengths, by_positions, use_cache):
    model, texts = lm.tiny(family), documents()
    want = alone(model, texts)
    batch = flattened(texts, return_flash_attn_kwargs=by_lengths, return_position_ids=by_positions)
    got = patch(model)(**batch, use_cache=use_cache).logits
    assert_near(got, want, 1e-4)
    assert_packed(served)
    weight, seed = model.get_input_embeddings().weight, torch.randn_like(want)
    assert_near(*(torch.autograd.grad(out, weight, seed)[0] for out in (got, want)), 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("case", ["static cache", "padding", "unmasked padding", "own mask"])
def test_documents_stay_apart_beside(case):
    model, texts, total = lm.tiny("llama"), documents(), sum(LENGTHS)
    want, batch = alone(model, texts), flattened(texts, return_flash_attn_kwargs=True)
    del batch["labels"]
    if case == "static cache":
        batch["cache"] = transformers.StaticCache(config=model.config, max_cache_len=40)
    elif case == "own mask":
        batch["attention_mask"] = torch.full((1, 1, total, total), -torch.inf).triu(1)
    else:
        for name in ("input_ids", "position_ids"):
            batch[name] = torch.nn.functional.pad(batch[name], (0, 3))
        if case == "padding":
            batch["attention_mask"] = batch["input_ids"] != 0
    assert_near(patch(model)(**batch).logits[:, :total], want, 1e-4)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_a_flattened_batch_compiles_whole(model_type):
    model, texts = architectures.tiny(model_type, num_hidden_layers=1), documents()
    want = alone(model, texts)
    compiled = torch.compile(patch(model), fullgraph=True, backend="eager")
    assert_near(compiled(**flattened(texts, return_flash_attn_kwargs=True)).logits, want, 1e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_stay_apart_when_only_the_last_queries_are_kept(use_cache):
    model, texts = architectures.tiny("gemma4_text"), documents()
    want, batch = alone(model, texts), flattened(texts, return_flash_attn_kwargs=True)
    del batch["labels"]
    got = patch(model)(**batch, logits_to_keep=10, use_cache=use_cache).logits
    assert_near(got, want[:, -10:], 1e-4)


@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("model_type", ["falcon", "nemotron", "stablelm"])
def test_lengths_reach_an_attention_that_the_layers_keep_them_from(served, model_type, checkpoints):
    model, texts = (
        architectures.tiny(model_type, needed={"num_key_value_heads": 2}).train(),
        documents(),
    )
    weight, want = model.get_input_embeddings().weight, alone(model, texts)
    seed = torch.randn_like(want)
    (gradient,) = torch.autograd.grad(want, weight, seed)
    if checkpoints:
        model.activation_checkpointing_enable(checkpoints)
    batch = flattened(texts, return_flash_attn_kwargs=True, return_position_ids=False)
    got = patch(model).forward(**batch).logits  # as peft calls it, past any hook
    got.backward(seed)
    assert_near(got, want, 1e-4)
    assert_near(weight.grad, gradient, 1e-4)
    assert_packed(served)
    assert_near(alone(model, texts), want, 1e-4)  # nothing is left over for the next call


@pytest.mark.parametrize("route", ["pickled", "loaded with the name", "asked for weights"])
def test_dropped_lengths_keep_documents_apart_in_a_model_that_is(route):
    model, texts = architectures.tiny("falcon"), documents()
    want, batch = alone(model, texts), flattened(texts, return_flash_attn_kwargs=True)
    register()
    if route == "loaded with the name":
        model = architectures.tiny("falcon", "kernel_loader")
    else:
        model = pickle.loads(pickle.dumps(patch(model)))
    assert_near(model(**batch, output_attentions=route == "asked for weights").logits, want, 1e-4)


def test_documents_that_mix_as_under_eager_are_warned_of(registry):
    model, batch = architectures.tiny("llama"), flattened(documents())
    want = model(**batch).logits
    with pytest.warns(UserWarning, match="its documents attend to one another"):
        assert_near(patch(model)(**batch).logits, want, 1e-4)


def test_chunks_that_ignore_the_documents_are_refused():
    model, texts = architectures.tiny("llama4_text"), documents()
    want, batch = alone(model, texts), flattened(texts, return_flash_attn_kwargs=True)
    assert_near(patch(model)(**batch, use_cache=False).logits, want, 1e-4)
    with pytest.raises(ValueError, match="needs position_ids and use_cache=False"):
        model(**batch)


@pytest.mark.parametrize("window", [None, 40])
def test_a_long_packed_mask_equals_that_of_transformers(window):
    register()
    masks, rows = transformers.masking_utils, ((100, 1, 199), (300,))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    make = masks.create_sliding_window_causal_mask if window else masks.create_causal_mask
    configs = (
        transformers.MistralConfig(sliding_window=window, attn_implementation=name)
        for name in ("kernel_loader", "sdpa")
    )
    ours, theirs = (make(c, torch.zeros(2, 300, 1), None, None, positions) for c in configs)
    assert torch.equal(ours, theirs)
    q = torch.randn(2, 1, 300, 8)
    assert_near(attention(None, q, q, q, ours), attention(None, q, q, q, theirs))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 6), st.integers(0, 3)), min_size=2, max_size=4),
    causal=st.booleans(),
    biased=st.booleans(),
)
def test_any_lengths_match_float64(sizes, causal, biased):
    queries, keys = [new for new, _ in sizes], [new + cached for new, cached in sizes]
    q, (k, v) = torch.randn(sum(queries), 4, 8), torch.randn(2, sum(keys), 2, 8)
    parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    want = torch.cat([exact_attention(*part, causal=causal)[0] for part in parts])
    options = dict(cu_seq_lens_q=ends(queries), cu_seq_lens_k=ends(keys), is_causal=causal)
    bias = torch.zeros(1, 4, len(q), len(k)) if biased else None
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    assert_near(attention(None, *heads_first, position_bias=bias, **options)[0], want)


@pytest.mark.parametrize(
    ("totals", "error", "message"),
    [
        (torch.tensor([0, 3, 9]), ValueError, "cover 9 queries and 9 keys, but the layer has 6"),
        (torch.tensor([0, 7, 6]), ValueError, "never fall"),
        (torch.tensor([1, 3, 6]), ValueError, "start at 0"),
        (torch.tensor([0.0, 3, 6]), TypeError, "cu_seq_lens_q"),
        ([0, 3, 6], TypeError, "cu_seq_lens_q must be a tensor"),
    ],
)
def test_lengths_that_do_not_fit_raise(totals, error, message):
    q = torch.randn(1, 2, 6, 8)
    with pytest.raises(error, match=message):
        attention(None, q, q, q, cu_seq_lens_q=totals, cu_seq_lens_k=totals)


def test_a_vision_tower_ignores_the_lengths_of_the_text():
    tower, pixels = architectures.tiny("clip_vision_model"), torch.randn(1, 3, 32, 32)
    want, totals = tower(pixels)[0], ends([9, 8])  # as many as it has patches
    assert_near(patch(tower)(pixels, cu_seq_lens_q=totals, cu_seq_lens_k=totals)[0], want, 1e-4)
