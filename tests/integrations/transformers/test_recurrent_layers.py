"""Patched convolutions, delta rules and scans give the stock values, states and gradients."""

import copy
import functools
import sys

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize, record_calls
from kernel_loader._dispatch import ops
from kernel_loader.extensions.ops import recurrent
from tests.support.hybrids import FAMILIES, ops_of, tiny, transformers

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
IDS = torch.randint(3, 64, (2, 30), generator=torch.Generator().manual_seed(0))
each_family = pytest.mark.parametrize("family", FAMILIES)
each_kind = pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])


@functools.cache
def pair(family):
    stock = tiny(family)
    return stock, patch(copy.deepcopy(stock), replay=False)


def states(cache):
    names = ("conv_states", "recurrent_states", "cumulative_length_linear", "has_previous_state")
    return [getattr(layer, name, None) for layer in cache.layers for name in names]


@torch.no_grad()
def in_parts(model, lengths, mask=None):
    cache, logits, end = transformers.DynamicCache(config=model.config), [], 0
    for ids in IDS[:, : sum(lengths)].split(lengths, 1):
        end += ids.shape[1]
        seen = None if mask is None else mask[:, :end]
        logits.append(model(ids, cache=cache, attention_mask=seen, use_cache=True).logits)
    return torch.cat(logits, 1), states(cache)


@each_family
def test_a_prompt_then_steps_and_runs_of_tokens(family):
    (stock, ours), lengths = pair(family), [2, 1, 1, 3, 19, 1]
    mask = (torch.arange(30) >= torch.tensor([[1], [0]])).long()
    with record_calls() as calls:
        found = in_parts(ours, lengths, mask)
    assert_close(found, in_parts(stock, lengths, mask), **CLOSE)
    layers = 2 if family in ("falcon_h1", "mamba2") else 1
    for op in ops_of(family):
        assert calls.counts[f"{op}_cpu"] == layers * len(lengths)
        assert op in describe(ours)
    assert not [row for row in describe(ours).splitlines() if "Gated" in row and "left" in row]


@each_family
def test_gradients(family):
    def gradients(model):
        return torch.autograd.grad(model(IDS, labels=IDS).loss, [*model.parameters()])

    assert_close(*map(gradients, pair(family)), **CLOSE)


@each_kind
def test_training_saves_no_more_than_stock(family):
    def saved_bytes(model):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logits = model(IDS.repeat(1, 5)[:, :128], use_cache=False).logits
        return logits.requires_grad * sum(saved.values())

    stock = tiny(family, mamba_chunk_size=64)
    assert 0 < saved_bytes(patch(copy.deepcopy(stock))) <= saved_bytes(stock)


@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "lfm2"])
@pytest.mark.parametrize("training", [False, True])
def test_packed_sequences_stay_apart(family, training):
    (stock, ours), lengths = pair(family), torch.tensor([9, 1, 4])
    ids, bounds = IDS[:1, :14], torch.tensor([0, 9, 10, 14], dtype=torch.int32)
    packing = {"seq_idx": torch.arange(3).repeat_interleave(lengths)[None].int()}
    if family != "mamba2":
        packing["position_ids"] = torch.cat([*map(torch.arange, lengths)])[None]
        packing |= dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=9, max_length_k=9)
    with torch.set_grad_enabled(training):
        found = copy.deepcopy(ours).train(training)(ids, **packing).logits
        apart = [stock(part).logits for part in ids.split(lengths.tolist(), 1)]
    assert_close(found, torch.cat(apart, 1), **CLOSE)


@each_kind
@torch.no_grad()
def test_tokens_can_be_taken_back_and_a_cache_reset(family):
    def history(model):
        cache = transformers.DynamicCache(config=model.config)
        model(IDS[:, :2], cache=cache)
        cache.reset()
        found = [model(IDS[:, :5], cache=cache).logits]
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for length, wrong in ((5, 2), (1, 1), (3, 0)):
            found.append(model(IDS[:, :length], cache=cache).logits)
            cache.crop(-wrong)
        return found, states(cache)

    assert_close(*map(history, pair(family)), **CLOSE)


@each_kind
def test_bfloat16_is_as_close_to_float32_as_stock(family):
    want = in_parts(pair(family)[0], [9, 1, 1])[0]
    halves = [in_parts(copy.deepcopy(model).bfloat16(), [9, 1, 1]) for model in pair(family)]
    stock, ours = ((logits.float() - want).norm() for logits, _ in halves)
    assert ours <= 1.5 * stock
    assert_close(halves[0][1], halves[1][1], rtol=0.1, atol=0.1)  # and their dtypes


@each_kind
def test_a_helper_that_the_user_replaces_is_called(family, monkeypatch):
    ours, calls = pair(family)[1], []
    module = sys.modules[type(ours).__module__]
    stock = module.causal_conv1d_fn
    monkeypatch.setattr(
        module, "causal_conv1d_fn", lambda *a, **k: calls.append(1) or stock(*a, **k)
    )
    ours(IDS)
    assert calls


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1"])
def test_a_scans_output_projection_is_quantized_and_still_trains(family):
    model = quantize(tiny(family)).train()
    assert "reads its weight" not in describe(model)
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert model.model.layers[0].mamba.A_log.grad.any()


def test_code_that_computes_something_else_is_left_alone(monkeypatch):
    from kernel_loader.integrations.transformers.recurrent import recurrent_replacement

    mixer = type(pair("qwen3_5_text")[0].model.layers[0].linear_attn)
    assert recurrent_replacement(mixer).ops == "causal_conv1d, gated_delta_rule"
    monkeypatch.setattr(sys.modules[mixer.__module__], "l2norm", lambda x, **_: x)
    assert recurrent_replacement(mixer).ops == "causal_conv1d"


@pytest.fixture
def as_with_gpu_kernels(monkeypatch):
    """On meta tensors, which fail on any read by the host, the GPU's backends run references."""
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    for kind in (recurrent._Triton, recurrent._Fla):
        monkeypatch.setattr(kind, "devices", ("meta",))
        monkeypatch.setattr(kind, "_requires", ())
        monkeypatch.setattr(
            kind, "_implementation", lambda self: self._declaration._contract().reference
        )
    ops.forget()
    yield
    ops.forget()


@each_kind
@pytest.mark.usefixtures("as_with_gpu_kernels")
@pytest.mark.parametrize("has_library", [False, True])
@torch.no_grad()
def test_on_a_gpu_a_prompt_keeps_the_library_that_transformers_has(
    family, has_library, monkeypatch
):
    from kernel_loader.integrations.transformers.recurrent import switch

    monkeypatch.setattr(switch, "_has_library", lambda *_: has_library)
    model = copy.deepcopy(pair(family)[0]).to("meta", torch.bfloat16)
    layer = next(each for each in model.modules() if hasattr(each, "A_log"))
    forward = switch.mixer_replacement(type(layer)).forward
    cache, served = transformers.DynamicCache(config=model.config), []
    for length in (40, 1):
        with record_calls() as calls:
            forward(layer, layer.A_log.new_empty(2, length, 32), cache=cache)
        served.append([*calls.counts])
    prompt = [] if has_library else [f"{op}_fla" for op in ops_of(family)]
    assert served == [prompt, [f"{op}_triton" for op in ops_of(family)]]
