"""On an accelerator, the drop-ins wait no more than the code that they replace."""

import itertools
import weakref

import pytest
import torch

import kernel_loader
from tests.support.accelerator import Graph, as_accelerator, waits
from tests.support.dropins import OURS, assert_near

transformers = pytest.importorskip("transformers", minversion="5.27")

from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402


@pytest.fixture(autouse=True)
def _on_an_accelerator():
    with as_accelerator():
        yield


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (5, False), (5, True), (9, True)])
def test_the_sdpa_drop_in(device, queries, causal):
    q = torch.randn(2, 4, queries, 8, device=device, requires_grad=True)
    k = torch.randn(2, 2, 7, 8, device=device)
    mask = None if causal else torch.rand(2, 1, queries, 7, device=device) < 0.5

    def step():
        out = kernel_loader.scaled_dot_product_attention(q, k, k, mask, 0, causal, enable_gqa=True)
        out.sum().backward()

    step()
    with waits() as waited:
        step()
    assert not waited


def flattened(lengths=(9, 1, 7), padding=0, without=(), **others):
    ids = torch.arange(3, 3 + sum(lengths) + padding)[None]
    positions = torch.cat([*map(torch.arange, lengths), torch.zeros(padding, dtype=torch.long)])
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    batch = dict(input_ids=ids, position_ids=positions[None], **others)
    batch.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends.clone())
    batch.update(max_length_q=max(lengths), max_length_k=max(lengths))
    return {name: value for name, value in batch.items() if name not in without}


def alone(model, batch, lengths=(9, 1, 7)):
    texts = batch["input_ids"][:, : sum(lengths)].split(lengths, 1)
    return torch.cat([model(text).logits for text in texts], 1)


def steady_waits(model, name, run):
    """The result of the second run, and how often it waited."""
    model.set_attn_implementation(name)
    run(model)
    with waits() as waited:
        return run(model), len(waited)


@pytest.mark.parametrize("family", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name in lm.DECODER_RUNS if name != "packed"])
def test_a_model_waits_no_more_than_on_sdpa(family, name):
    model, run = lm.tiny(family), lm.DECODER_RUNS[name]
    want, stock = steady_waits(model, "sdpa", run)
    got, ours = steady_waits(model, "kernel_loader", run)
    assert ours <= stock
    for one, other in zip(got, want, strict=True):
        assert_near(one.float(), other.float(), 1e-4)


BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
READ_AND_COPIED_BACK = 2


@torch.no_grad()
@pytest.mark.parametrize(
    ("changes", "extra"),
    [
        ({}, 0),
        ({"padding": 3}, 0),
        ({"static": True}, 0),
        ({"static": True, "padding": 3, "attention_mask": torch.arange(20)[None] < 17}, 0),
        ({"without": ["max_length_q"]}, READ_AND_COPIED_BACK),
        ({"use_cache": False, "padding": 3}, READ_AND_COPIED_BACK),
        ({"use_cache": False, "without": BOUNDS}, READ_AND_COPIED_BACK),
    ],
    ids=str,
)
def test_a_flattened_batch_never_waits_in_each_layer(changes, extra):
    model, changes = lm.tiny("llama", num_hidden_layers=3), dict(changes)
    static, batch = changes.pop("static", False), flattened(**changes)

    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=40) if static else None
        return model(**batch, cache=cache).logits[:, :17]

    want = alone(model, batch)
    (_, stock), (got, ours) = (steady_waits(model, name, run) for name in ("sdpa", "kernel_loader"))
    assert ours <= stock + extra
    assert_near(got, want, 1e-4)


def test_unread_documents_are_packed_and_have_gradients(served):
    model, batch = lm.tiny("gemma2"), flattened()
    want = alone(model, batch)
    model.set_attn_implementation("kernel_loader")
    got = model(**batch).logits
    assert {(call.extension, call.args[0].dim()) for call in served} == {(OURS, 3)}
    weight, seed = model.get_input_embeddings().weight, torch.randn_like(want)
    assert_near(*(torch.autograd.grad(out, weight, seed)[0] for out in (got, want)), 1e-4)


@torch.no_grad()
def test_a_document_ends_where_the_totals_or_the_positions_say():
    model, batch = lm.tiny("llama"), flattened((4, 13), use_cache=False)
    batch["position_ids"] = flattened((10, 7))["position_ids"]
    want = alone(model, batch, (4, 6, 7))
    model.set_attn_implementation("kernel_loader")
    assert_near(model(**batch).logits, want, 1e-4)


@torch.no_grad()
def test_only_the_last_queries_are_kept():
    model, batch = architectures.tiny("gemma4_text"), flattened()
    want = alone(model, batch)[:, -10:]
    model.set_attn_implementation("kernel_loader")
    assert_near(model(**batch, logits_to_keep=10).logits, want, 1e-4)


@pytest.mark.parametrize(
    ("totals", "message"), [([0, 3, 19], "do not fit"), ([0, 9, 8], "never fall")]
)
def test_bad_totals_fail_an_assertion(totals, message):
    model = lm.tiny("llama")
    model.set_attn_implementation("kernel_loader")
    with pytest.raises(RuntimeError, match=message):
        model(**flattened() | dict.fromkeys(BOUNDS, torch.tensor(totals)))


@torch.inference_mode()
def test_totals_that_change_in_place_are_followed():
    model, batch = lm.tiny("llama"), flattened()
    others = flattened((2, 9, 6))
    want = alone(model, others, (2, 9, 6))
    model.set_attn_implementation("kernel_loader")
    graph = Graph(lambda: model(**batch).logits)
    for name in ("position_ids", *BOUNDS):
        batch[name].copy_(others[name])
    assert_near(graph.replay(), want, 1e-4)
    assert_near(model(**batch).logits, want, 1e-4)


@torch.no_grad()
def test_a_graph_of_one_decoding_step_replays_for_the_next():
    model, (ids, real) = lm.tiny("llama"), lm.batch("left").values()
    want = model(ids, attention_mask=real).logits
    model.set_attn_implementation("kernel_loader")
    cache = transformers.StaticCache(config=model.config, max_cache_len=lm.LENGTH)
    model(ids[:, :8], attention_mask=real[:, :8], cache=cache)
    token, position = ids[:, 8:9].clone(), torch.tensor([[8]])

    def step():
        logits = model(token, real, position, cache=cache).logits
        token.copy_(ids.index_select(1, position.add_(1)[0]))
        return logits

    graph = Graph(step)  # which has run twice
    for index in (10, 11, 12):
        assert_near(graph.replay()[:, 0], want[:, index], 1e-4)


def test_no_mask_outlives_its_pass():
    lm.register()
    q, mask = torch.randn(1, 2, 17, 8), torch.ones(1, 1, 17, 17, dtype=torch.bool)
    transformers.AttentionInterface()["kernel_loader"](None, q, q, q, mask, **flattened())
    mask = weakref.ref(mask)
    assert mask() is None


def test_a_graph_reads_a_mask_that_was_made_before_it():
    lm.register()
    attention, q = transformers.AttentionInterface()["kernel_loader"], torch.randn(1, 2, 6, 8)
    make_mask = transformers.AttentionMaskInterface()["kernel_loader"]
    mask = make_mask(batch_size=1, q_length=6, kv_length=6, allow_is_causal_skip=False)
    graph = Graph(lambda: attention(None, q, q, q, mask)[0])
    mask.copy_(torch.eye(6, dtype=torch.bool))
    assert_near(graph.replay(), q.transpose(1, 2))
