"""A call that asks for the attention's weights gets those of the model's own eager code."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from torch.utils._pytree import tree_leaves  # noqa: E402

from kernel_loader.integrations.transformers import patch, unpatch  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402
from tests.support.dropins import OURS, assert_near  # noqa: E402


def assert_same_weights(got, want):
    got, want = (tree_leaves([out[k] for k in out if "attentions" in k]) for out in (got, want))
    assert want
    for one, other in zip(got, want, strict=True):
        assert_near(one, other, 1e-4)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "gpt2", "falcon", "t5"])
def test_only_the_call_that_asks_runs_eager(served, model_type, padding):
    model, batch = architectures.tiny(model_type), lm.batch(padding)
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"][:, :5]
    kind, want = type(model), model(**batch, output_attentions=True)
    got = patch(model)(**batch, output_attentions=True)
    assert_same_weights(got, want)
    assert_near(got.logits, want.logits, 1e-4)
    assert OURS not in served.names
    model(**batch)
    assert OURS in served.names and type(unpatch(model)) is kind


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating(cache):
    model, options = lm.tiny("mistral"), dict(max_new_tokens=3, cache_implementation=cache)
    options.update(output_attentions=True, return_dict_in_generate=True, disable_compile=True)
    want = model.generate(**lm.batch(), **options)
    assert_same_weights(patch(model).generate(**lm.batch(), **options), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_drops_the_same_weights(reentrant):
    stock = architectures.tiny("gpt2", attn_pdrop=0.5).train()
    ours = patch(copy.deepcopy(stock))
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    for model in (stock, ours):
        torch.manual_seed(0)
        ids = lm.batch()["input_ids"]
        model(ids, labels=ids, output_attentions=True, use_cache=False).loss.backward()
    assert_near(*(model.transformer.wpe.weight.grad for model in (ours, stock)), 1e-4)


def test_whisper_is_back_on_our_attention_after_its_timestamps(served):
    config = architectures.tiny("whisper", suppress_tokens=None, begin_suppress_tokens=None).config
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(
        type(config)(**{**config.to_dict(), "is_encoder_decoder": True})
    ).eval()
    model.generation_config.alignment_heads = [[0, 1], [1, 0]]
    model.generation_config._from_model_config = False
    audio, options = torch.randn(1, 80, 128), dict(max_new_tokens=4, min_new_tokens=4)
    want = copy.deepcopy(model).generate(audio, return_token_timestamps=True, **options)
    got = patch(model).generate(audio, return_token_timestamps=True, **options)
    assert torch.equal(got["token_timestamps"], want["token_timestamps"])
    served.clear()
    model.generate(audio, **options)
    assert OURS in served.names


def test_a_model_that_came_from_eager_can_be_set_to_give_weights(tmp_path):
    model = lm.tiny("llama")
    want = model(**lm.batch(), output_attentions=True)
    patch(model).config.output_attentions = True
    assert_same_weights(model(**lm.batch()), want)
    model.save_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "falcon"])
def test_a_compiled_call_gets_weights_and_the_next_does_not(model_type):
    model = architectures.tiny(model_type, num_hidden_layers=1)
    want, graphs = model(**lm.batch(), output_attentions=True), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(patch(model), backend=backend, fullgraph=True)
    assert_same_weights(compiled(**lm.batch(), output_attentions=True), want)
    assert_near(compiled(**lm.batch()).logits, want.logits, 1e-4)
    assert ["flash_attention" in code for code in graphs] == [False, True]
