"""`patch` on downloaded models."""

import runpy

import pytest
import torch
import transformers

from tests import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "benchmarks" / "patched_models.py")


def test_encoders_keep_their_outputs(script):
    load, minilm = script["load"], script["MINILM"]
    padding = torch.arange(64) < torch.tensor([[64], [20]])
    inputs = {"input_ids": script["tokens"](minilm, 2, 64), "attention_mask": padding}
    rows = [script["inference"]("MiniLM", load(minilm), 1, **inputs)]
    rows += script["run"](["whisper"], turns=1, steps=0, length=0)
    assert all(0 < row["largest_difference"] < 1e-3 for row in rows), rows


def test_smollm_writes_the_same_text(script):
    model = script["load"](script["SMOLLM"], transformers.AutoModelForCausalLM)
    ids = script["tokens"](script["SMOLLM"], 2, 24)
    padding = torch.arange(24) >= torch.tensor([[0], [5]])
    settings = dict(attention_mask=padding.long(), max_new_tokens=8, do_sample=False)
    want = model.generate(ids, **settings)
    assert torch.equal(script["patch"](model).generate(ids, **settings), want)


def test_a_fine_tune_follows_the_stock_loss_curve(script):
    losses = script["fine_tune"](steps=6, length=32)["losses"]
    assert losses["patched"] == pytest.approx(losses["stock"], abs=2e-3)
