"""`attn_implementation="kernel_loader"` against eager attention, on published weights."""

import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers import register  # noqa: E402
from tests.support import language_models as lm  # noqa: E402

pytestmark = pytest.mark.slow
DECODERS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@functools.lru_cache(maxsize=1)
def pretrained(kind, name):
    register()
    options = dict(attn_implementation="kernel_loader", dtype=torch.float32)
    return getattr(transformers, kind).from_pretrained(name, **options)


@pytest.mark.parametrize("run", [*lm.DECODER_RUNS, "autocast"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoders(served, name, run):
    model = pretrained("AutoModelForCausalLM", name)
    if run == "autocast":
        lm.assert_autocast_is_no_worse_than_eager(model, served)
    else:
        lm.assert_matches_eager(model, lm.DECODER_RUNS[run], served)


@pytest.mark.parametrize("padding", [None, "left", "right", "autocast"])
def test_minilm(served, padding):
    model = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    if padding == "autocast":
        lm.assert_autocast_is_no_worse_than_eager(model, served)
    else:
        lm.assert_matches_eager(model, lm.forward(padding), served)


@pytest.mark.parametrize("run", ["dynamic cache", "static cache, padded", "training"])
def test_t5(served, run):
    model = pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small")
    lm.assert_matches_eager(model, lm.DECODER_RUNS[run], served)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper(served, cache):
    features = torch.randn(1, 80, 3000).cumsum(2).sin()

    @torch.no_grad()
    def transcribe(model):
        options = dict(max_new_tokens=6, min_new_tokens=6, language="en", disable_compile=True)
        tokens = model.generate(features, cache_implementation=cache, **options)
        return [tokens, model(features, decoder_input_ids=tokens).logits]

    model = pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    lm.assert_matches_eager(model, transcribe, served)


def test_vit(served):
    pixels = torch.randn(1, 3, 224, 224, requires_grad=True)

    def classify(model):
        logits = model(pixels).logits
        return [logits, *torch.autograd.grad(logits.logsumexp(1).sum(), pixels)]

    model = pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")
    lm.assert_matches_eager(model, classify, served)
