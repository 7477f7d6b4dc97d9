"""sentence-transformers skips the padding where its caller cannot get those positions."""

import copy
import pickle
import re

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("sentence_transformers")

import sentence_transformers as library
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from kernel_loader import describe, patch, unpatch
from tests.support.padding import attended_rows

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Yes.", "A short one.", "And one that goes on " + "and on " * 12, "Two words"]
CLOSE = dict(atol=5e-5, rtol=1e-4, check_dtype=False)


@pytest.fixture(scope="module")
def loaded():
    return library.SentenceTransformer(MINILM, device="cpu", config_kwargs={"num_hidden_layers": 2})


@pytest.fixture
def stock(loaded):
    return copy.deepcopy(loaded)


def check(stock, ours, *, skips, **options):
    options["convert_to_tensor"] = True
    with attended_rows() as rows:
        found = ours.encode(SENTENCES, **options)
    mask = stock.preprocess(SENTENCES, prompt=options.get("prompt"))["attention_mask"]
    assert rows == {int(mask.sum()) if skips else mask.numel()}
    want = stock.double().encode(SENTENCES, **options)
    if options.get("output_value", "") is None:
        found, want = ([row["token_embeddings"] for row in rows] for rows in (found, want))
    assert_close(found, want, **CLOSE)


def status(model):
    return re.search("the padding +1 +(.*)", describe(model))[1]


@pytest.mark.parametrize("prompt", [None, "a query: "])
def test_every_kind_of_pooling(stock, prompt):
    modes = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    stock[1] = Pooling(384, modes, include_prompt=False)
    stock.append(Dense(384 * len(modes), 32))
    ours = patch(copy.deepcopy(stock))
    check(stock, ours, skips=True, prompt=prompt)
    assert status(ours).startswith("skipped in encode")


def test_what_a_caller_can_read_keeps_its_values(stock):
    ours = patch(copy.deepcopy(stock))
    check(stock, ours, skips=True, output_value="token_embeddings")
    check(stock, ours, skips=False, output_value=None)
    for _ in range(6):  # often enough to be replayed
        ours.encode(SENTENCES)
        with torch.inference_mode():
            found, want = (m(m.preprocess(SENTENCES))["token_embeddings"] for m in (ours, stock))
        assert_close(found, want, **CLOSE)
        check(stock, ours, skips=True)
    ours.tokenizer.padding_side = stock.tokenizer.padding_side = "left"
    check(stock, ours, skips=False)


class MeanOfAll(torch.nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": features["token_embeddings"].mean(1)}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.append(MeanOfAll()), "MeanOfAll may read it"),
        (lambda model: model.__setitem__(1, MeanOfAll()), "does not pool by the mask"),
        (lambda model: model[1].register_forward_hook(lambda *_: None), "has a hook"),
        (lambda model: setattr(model[2], "module_input_name", "token_embeddings"), "may read it"),
    ],
)
def test_modules_that_may_read_the_padding(stock, change, reason):
    ours = patch(copy.deepcopy(stock))
    change(stock), change(ours)
    check(stock, ours, skips=False)
    assert reason in status(ours)


def test_a_pickle_skips_until_it_is_unpatched(stock):
    ours = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock))))
    check(stock, ours, skips=True)
    assert "the padding" not in describe(unpatch(ours))
    assert type(ours[0].model) is type(stock[0].model)


def test_a_cross_encoder():
    stock = library.CrossEncoder(MINILM, device="cpu", config_kwargs={"num_hidden_layers": 2})
    ours, pairs = patch(copy.deepcopy(stock)), [("Which?", each) for each in SENTENCES]
    with attended_rows() as rows:
        assert_close(ours.predict(pairs), stock.double().predict(pairs), **CLOSE)
    assert rows == {int(stock.preprocess(pairs)["attention_mask"].sum())}
