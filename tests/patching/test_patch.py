"""`patch` and `unpatch` on tiny random models."""

import copy
import io
import pickle
from collections import Counter

import pytest
import torch
import transformers
from torch.testing import assert_close

from kernel_loader import record_calls
from kernel_loader.integrations.transformers import patch, unpatch
from tests.support.patching import DECODER, IDS, results, tiny

ROTARY = {*DECODER, "rotary_embedding_cpu"}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {*ROTARY, "add_rms_norm_cpu", "silu_and_mul_cpu"}),
        ("qwen3", {*ROTARY, "add_rms_norm_cpu", "silu_and_mul_cpu"}),
        ("phi3", {*DECODER, "add_rms_norm_cpu", "silu_and_mul_cpu"}),
        ("olmo2", {*DECODER, "silu_and_mul_cpu"}),
        ("gemma2", {*ROTARY, "gelu_and_mul_cpu"}),
        (
            "gpt2",
            {"flash_attention_cpu", "layer_norm_cpu", "gelu_and_mul_cpu", "cross_entropy_cpu"},
        ),
        ("bloom", {"layer_norm_cpu", "cross_entropy_cpu"}),
    ],
)
def test_decoders_keep_their_values_and_gradients(family, expected, served):
    model = tiny(family)
    padding = torch.ones_like(IDS)
    padding[1, -3:] = 0
    want = results(model, attention_mask=padding)
    assert_close(results(patch(model), attention_mask=padding), want, atol=2e-5, rtol=1e-4)
    assert {name for name in served if not name.startswith("linear_")} == expected
    assert any(name.startswith("linear_") for name in served)


@pytest.mark.parametrize(
    ("family", "auto", "norm"),
    [
        ("bert", transformers.AutoModelForMaskedLM, "layer_norm_cpu"),
        ("t5", transformers.AutoModelForSeq2SeqLM, "rms_norm_cpu"),
    ],
)
def test_other_losses_are_not_shifted(family, auto, norm, served):
    model = tiny(family, auto, decoder_start_token_id=0, d_ff=48, num_decoder_layers=1)
    want = results(model)
    assert_close(results(patch(model)), want, atol=2e-5, rtol=1e-4)
    assert norm in served


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": IDS.flip(1)},
        {"ignore_index": int(IDS[0, 3])},
    ],
)
def test_loss_takes_the_trainers_arguments(inputs):
    model = tiny()
    want = model(IDS, labels=IDS, **inputs).loss
    assert_close(patch(model)(IDS, labels=IDS, **inputs).loss, want)


def test_a_loss_of_the_users_own_is_kept():
    model = tiny()
    model.loss_function = lambda logits, **_: logits.new_tensor(3.0)
    assert unpatch(patch(model))(IDS, labels=IDS).loss == patch(model)(IDS, labels=IDS).loss == 3


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_unpatch_restores_everything(attention, served):
    model = tiny(attn_implementation=attention)
    classes, want = [type(module) for module in model.modules()], results(model)
    patch(patch(model)).train().eval()
    assert unpatch(unpatch(model)) is model
    assert [type(module) for module in model.modules()] == classes
    assert model.config._attn_implementation == attention
    assert_close(results(model), want, atol=0, rtol=0)
    assert not served


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "step",
    [
        lambda model: model.train().eval().train(),
        lambda model: model.double().float(),
        lambda model: pickle.loads(pickle.dumps(model)),
        copy.deepcopy,
        through_torch_save,
    ],
)
def test_the_patch_survives(step, served):
    model = step(patch(tiny()))
    assert_close(results(model), results(tiny()), atol=2e-5, rtol=1e-4)
    assert served > {*DECODER, "silu_and_mul_cpu"}
    served.clear()
    results(unpatch(model))
    assert not served


def test_patching_one_model_leaves_its_copy_alone(served):
    model = patch(tiny())
    unpatch(copy.deepcopy(model))(IDS)
    assert not served
    model(IDS)
    assert served > {"flash_attention_cpu", "rms_norm_cpu"}


def test_a_saved_model_is_a_stock_one(tmp_path):
    tiny().save_pretrained(tmp_path / "stock")
    patch(tiny()).save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()


def test_generation_and_checkpointing():
    model = tiny()
    settings = dict(attention_mask=torch.ones_like(IDS), max_new_tokens=4, do_sample=False)
    text, want = model.generate(IDS, **settings), results(model)
    assert torch.equal(patch(model).generate(IDS, **settings), text)
    model.train()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert_close(results(model, use_cache=False), want, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_keeps_dtypes_and_accuracy(family, autocast):
    model = tiny(family).bfloat16().float()
    exact = model(IDS).logits
    model = model if autocast else model.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        stock, ours = results(model), results(patch(model))
    assert {k: v.dtype for k, v in ours.items()} == {k: v.dtype for k, v in stock.items()}
    assert (ours["logits"] - exact).norm() < 2 * (stock["logits"] - exact).norm()


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "llama",
            {"linear": 8, "rms_norm": 2, "add_rms_norm": 1, "rotary_embedding": 2}
            | {"silu_and_mul": 1, "flash_attention": 1},
        ),
        ("gpt2", {"linear": 5, "layer_norm": 3, "gelu_and_mul": 1, "flash_attention": 1}),
    ],
)
def test_a_decoding_step_goes_through_the_loader(family, expected):
    model, want = patch(tiny(family)), tiny(family)(IDS[:, :1]).logits
    for _ in range(3):  # checked, then planned, then known to fit
        assert_close(model(IDS[:, :1]).logits, want, atol=2e-5, rtol=1e-4)
    with record_calls() as calls:
        model(IDS[:, :1])
    served = Counter(calls.counts).elements()
    assert Counter(name.rpartition("_")[0] for name in served) == expected


def test_a_patched_model_compiles_whole():
    model = patch(tiny("gemma2"))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(IDS, labels=IDS, use_cache=False).loss, model(IDS, labels=IDS).loss)


def test_another_activation_or_a_hooked_one_still_runs(served):
    other, hooked, seen = tiny(hidden_act="relu2"), tiny(), []
    want = other(IDS).logits
    assert_close(patch(other)(IDS).logits, want)
    patch(hooked).model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: seen.append(1))
    hooked(IDS)
    assert seen == [1]
    assert "silu_and_mul_cpu" not in served


@pytest.mark.parametrize("function", [patch, unpatch])
def test_only_modules_are_accepted(function):
    with pytest.raises(
        TypeError, match=r"model must be a torch\.nn\.Module or a pipeline, not str"
    ):
        function("gpt2")
