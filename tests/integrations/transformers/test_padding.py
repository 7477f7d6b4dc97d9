"""Classifiers skip their padding, and whatever could read those positions keeps its values."""

import copy
import pickle
import random
import re

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("transformers")

import transformers

from kernel_loader import describe, patch, quantize, unpatch
from tests.support.padding import attended_rows
from tests.support.plain_models import counted, randomized

FAMILIES = (
    "albert bert camembert data2vec-text distilbert electra ernie roberta roberta-prelayernorm "
    "xlm-roberta xlm-roberta-xl"
)
SIZES = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
SIZES |= dict(intermediate_size=64, hidden_dim=64, embedding_size=16, max_position_embeddings=48)
CLOSE = dict(atol=5e-5, rtol=1e-4, check_dtype=False)
LENGTH = 24


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def models(family="bert", head="ForSequenceClassification", **settings):
    """The stock one in float64, and ours."""
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    stock = randomized(getattr(transformers, f"AutoModel{head}").from_config(config))
    return copy.deepcopy(stock).double(), patch(stock)


def batch(lengths=(LENGTH, 3, 9, 1, 12, 5)):
    mask = (torch.arange(LENGTH) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(0))
    return dict(input_ids=ids.where(mask.bool(), 1), attention_mask=mask)


def check(stock, ours, given, *, skips):
    with attended_rows() as rows:
        found = ours(**given)
    mask = given["attention_mask"]
    assert rows == {int(mask.count_nonzero()) if skips else mask.numel()}
    assert_close(found.to_tuple(), stock(**given).to_tuple(), **CLOSE)


def status(model):
    return re.search("the padding +1 +(.*)", describe(model))[1]


@pytest.mark.parametrize("family", FAMILIES.split())
def test_each_family_classifies_and_chooses_from_its_real_tokens(family):
    check(*models(family), batch(), skips=True)
    choices = {name: x.view(2, 3, LENGTH) for name, x in batch().items()}
    check(*models(family, "ForMultipleChoice"), choices, skips=True)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_random_masks(family):
    stock, ours = models(family)
    draw, outcomes = random.Random(0), set()
    for _ in range(30):
        rows, share = draw.choice((1, 2, 5)), draw.choice((0.1, 0.5, 0.97))
        mask = torch.tensor([[draw.random() < share for _ in range(40)] for _ in range(rows)])
        mask[:, 0 if draw.random() < 0.7 else 1] = True
        ids = torch.tensor([[draw.randrange(64) for _ in range(40)] for _ in range(rows)])
        given = dict(input_ids=ids, attention_mask=mask.to(draw.choice((torch.bool, torch.long))))
        given |= draw.choice(({}, dict(token_type_ids=ids % 2), dict(position_ids=ids % 7)))
        given |= draw.choice(({}, dict(labels=ids[:, 0] % 2)))
        outcomes.add(skips := bool(mask[:, 0].all() and (~mask).sum() >= 32))
        check(stock, ours, given, skips=skips)
    assert outcomes == {True, False}


def test_other_ways_to_call():
    stock, ours = models()
    ids, mask = batch().values()
    want, vectors = stock(ids, mask).logits, ours.get_input_embeddings()(ids)
    with attended_rows() as rows, counted() as calls:
        assert_close(ours(ids, mask.float(), return_dict=False), (want,), **CLOSE)
        assert_close(ours(inputs_embeds=vectors, attention_mask=mask).logits, want, **CLOSE)
        with torch.autocast("cpu"):
            assert ours(ids, mask).logits.dtype is torch.bfloat16
    assert (rows, calls["flash_attention"]) == ({54}, 6)


def test_a_row_with_no_tokens_is_as_in_the_ordinary_pass():
    _, ours = models()
    with attended_rows() as rows:
        ours(**batch((0, 3, 9)))
    assert rows == {3 * LENGTH}


@pytest.mark.parametrize("head", ["", "ForTokenClassification", "ForQuestionAnswering"])
def test_outputs_for_each_token_keep_their_values(head):
    stock, ours = models(head=head)
    check(stock, ours, batch(), skips=False)
    assert "the padding" not in describe(ours)


def test_a_classifiers_encoder_and_hidden_states_keep_their_values():
    stock, ours = models()
    for _ in range(6):  # often enough to be replayed
        assert_close(ours(**batch()).logits, stock(**batch()).logits, **CLOSE)
        assert_close(ours.bert(**batch())[0], stock.bert(**batch())[0], **CLOSE)
    check(stock, ours, dict(batch(), output_hidden_states=True), skips=False)
    check(stock, ours, batch(), skips=True)  # transformers' hooks have stayed
    stock.set_attn_implementation("eager")
    found, want = (model(**batch(), output_attentions=True).attentions for model in (ours, stock))
    assert_close(found, want, **CLOSE)


@pytest.mark.parametrize("name", ["bert", "bert.encoder.layer.1.output", "bert.pooler"])
def test_hooks_see_the_padding(name):
    stock, ours = models()
    seen = []
    for model in (ours, stock):
        hook = lambda _, args, out: seen.append(out[0] if name == "bert" else args[0])  # noqa: E731
        model.get_submodule(name).register_forward_hook(hook)
    check(stock, ours, batch(), skips=False)
    assert_close(*seen, **CLOSE)
    assert status(ours).startswith(f"computed: {name} has a hook")


class MeanPooler(torch.nn.Module):
    def forward(self, hidden_states):
        return hidden_states.mean(1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(is_decoder=True, use_cache=False), "it is a decoder"),
        (dict(output_hidden_states=True), "every layer's output"),
        (dict(chunk_size_feed_forward=8), "the padded length"),
    ],
)
def test_configs_that_need_the_padding(settings, reason):
    stock, ours = models(**settings)
    check(stock, ours, batch(), skips=False)
    assert reason in status(ours)


def test_layers_that_may_read_the_padding(monkeypatch):
    stock, ours = models()
    with monkeypatch.context() as change:
        change.setattr(type(stock.bert.pooler), "forward", MeanPooler.forward)
        check(stock, ours, batch(), skips=False)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        check(stock, ours, batch(), skips=False)
    stock.bert.pooler = ours.bert.pooler = MeanPooler()
    check(stock, ours.eval(), batch(), skips=False)
    assert status(ours) == "computed: bert.pooler is not a layer that we know"
    choices = {name: x.view(2, 3, LENGTH) for name, x in batch().items()}
    check(*models("electra", "ForMultipleChoice", summary_type="mean"), choices, skips=False)


def test_another_attention_could_not_keep_the_rows_apart():
    stock, ours = models()
    ours.set_attn_implementation("sdpa")
    assert_close(ours(**batch()).logits, stock(**batch()).logits, **CLOSE)
    assert "not on our attention" in status(ours)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_training_and_tracing_are_ordinary():
    stock, ours = models(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    with torch.enable_grad():
        check(stock, ours, batch(), skips=False)
    check(stock, ours.train(), batch(), skips=False)
    ours.eval().requires_grad_(False)
    traced = torch.jit.trace(lambda *x: ours(*x).logits, (*batch().values(),), check_trace=False)
    other = batch((2, LENGTH, 20, 7, 1, 9))
    assert_close(traced(*other.values()), stock(**other).logits, **CLOSE)


def test_copies_skip_until_they_are_unpatched():
    stock, ours = models()
    assert status(ours).startswith("skipped in inference")
    for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(stock, model, batch(), skips=True)
    assert type(unpatch(ours)) is type(stock)
    assert vars(ours).keys() == vars(stock).keys()


def test_quantized():
    ours = quantize(models()[1])
    want = ours(**batch(), output_hidden_states=True).logits
    with attended_rows() as rows:
        assert_close(ours(**batch()).logits, want, atol=1e-2, rtol=0)  # int8 rounding may flip
    assert rows == {54}


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    stock = peft.get_peft_model(unpatch(models("roberta")[1]), config).eval()
    ours = patch(copy.deepcopy(stock))
    check(stock.double(), ours, batch(), skips=True)
