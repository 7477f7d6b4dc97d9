"""`quantize`: which layers it swaps, and what the model then does."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.nn.utils import parametrizations, prune

transformers = pytest.importorskip("transformers")

from kernel_loader import QuantizedWeight  # noqa: E402
from kernel_loader.integrations.transformers import patch, quantize, unpatch  # noqa: E402
from kernel_loader.nn import QuantizedLinear  # noqa: E402
from tests.support.quantized_models import IDS, assert_answers_alike, logits, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*does not speed them up")
MATRICES = torch.nn.Linear | torch.nn.Embedding
FAMILIES = {
    "llama": lambda: tiny(tie_word_embeddings=True),
    "gemma2": lambda: tiny("gemma2"),
    "gpt2": lambda: tiny("gpt2"),
    "falcon": lambda: transformers.FalconForCausalLM(
        transformers.FalconConfig(
            vocab_size=100, hidden_size=64, num_hidden_layers=1, num_attention_heads=4
        )
    ).eval(),
    "bert": lambda: tiny("bert", "AutoModelForMaskedLM"),
    "t5": lambda: tiny("t5", "AutoModelForSeq2SeqLM", d_ff=64, num_decoder_layers=1),
    "bart": lambda: tiny(
        "bart",
        "AutoModelForSeq2SeqLM",
        scale_embedding=True,
        decoder_layers=1,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
    ),
    "mamba": lambda: tiny("mamba", time_step_rank=32),
}


def reasons(model):
    found = {n: vars(m).get("_kernel_loader_not_quantized") for n, m in model.named_modules()}
    return {name: reason for name, reason in found.items() if reason}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_answers_as_before_and_comes_back_from_files_and_copies(family, tmp_path):
    model = FAMILIES[family]()
    stock = copy.deepcopy(model)
    assert quantize(model) is model
    assert_answers_alike(model, stock)
    for name, reason in reasons(model).items():
        is_table = isinstance(model.get_submodule(name), torch.nn.Embedding)
        assert is_table or (family, reason) == ("mamba", "the model's code reads its weight")

    model.tie_weights()
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for other in (model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
        head = other.get_output_embeddings()
        assert type(head) is QuantizedLinear
        assert head._packed is other.get_input_embeddings()._packed

    unpatch(loaded.dequantize())
    assert [type(m) for m in loaded.modules()] == [type(m) for m in stock.modules()]
    assert [n for n, _ in loaded.named_parameters()] == [n for n, _ in stock.named_parameters()]
    assert_answers_alike(model, loaded)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_patched_model_generates_on_its_rounded_weights(format, dtype):
    model = tiny(tie_word_embeddings=True)
    rounded = copy.deepcopy(model)
    for weight in (p for p in rounded.parameters() if p.dim() == 2):
        weight.data = QuantizedWeight.quantize(weight, format).dequantize()
    quantize(patch(model), format).to(dtype)

    assert_answers_alike(model, rounded)
    assert model.lm_head.weight.dtype == model.model.embed_tokens(IDS).dtype == dtype
    assert model.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape == (2, 27)


def test_each_float_weight_is_freed_before_the_next_is_read(monkeypatch):
    model, alive, original = tiny(), [], QuantizedWeight.quantize.__func__
    old = [weakref.ref(m.weight) for m in model.modules() if isinstance(m, MATRICES)]

    def counting(cls, matrix, *others):
        alive.append(sum(weight() is not None for weight in old))
        return original(cls, matrix, *others)

    monkeypatch.setattr(QuantizedWeight, "quantize", classmethod(counting))
    quantize(model)
    assert alive == list(range(len(old), 0, -1))
    assert all(weight() is None for weight in old)


def test_tied_layers_move_and_load_together():
    model, other = (quantize(tiny(tie_word_embeddings=True), f) for f in ("q8_0", "q4_0"))
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(other))
    model.to("meta")
    assert model.lm_head._packed is model.model.embed_tokens._packed


def test_hooks_stay_and_can_be_removed():
    model, seen = tiny(tie_word_embeddings=True), []
    layers = model.model.embed_tokens, model.model.layers[0].self_attn.q_proj, model.lm_head
    hooks = [layer.register_forward_hook(lambda m, *_: seen.append(m)) for layer in layers]
    logits(quantize(model))
    for hook in hooks:
        hook.remove()
    logits(model)
    assert seen == list(layers)


def test_layers_that_stay_in_floats_say_why():
    model = tiny(intermediate_size=72, tie_word_embeddings=True)
    attention = model.model.layers[0].self_attn
    parametrizations.weight_norm(attention.q_proj)
    prune.l1_unstructured(attention.k_proj, "weight", 0.5)
    expected = logits(model)
    quantize(model, skip=["embed_tokens", "layers.1", "*.o_p*"])

    found = reasons(model)
    assert found.pop("lm_head") == "it shares its weight with a layer that stays in floats"
    assert found.pop("model.layers.0.mlp.down_proj") == "its 72 inputs do not fill blocks of 32"
    assert found.pop("model.layers.0.self_attn.q_proj") == "another tool wraps it"
    assert found.pop("model.layers.0.self_attn.k_proj") == "another tool wraps it"
    assert [*found.values()] == ["it is in skip"] * 9
    assert (logits(model) - expected).norm() < 0.03 * expected.norm()

    quantize(model, "q4_0")
    assert (model.lm_head.format, attention.v_proj.format) == ("q4_0", "q8_0")
    assert "lm_head" not in reasons(model)


@pytest.mark.parametrize(
    ("value", "options", "error", "message"),
    [
        (torch.nan, {}, ValueError, "lm_head.weight.*not finite"),
        (-torch.inf, {}, ValueError, "lm_head.weight.*not finite"),
        (1e6, {"format": "q4_0"}, ValueError, "lm_head.weight.*too large"),
        (0, {"format": "q2_k"}, ValueError, "format is 'q2_k'.*q4_k_m"),
        (0, {"skip": ["lm_head", "proj"]}, ValueError, "skip has 'proj'"),
        (0, {"skip": [3]}, TypeError, "skip must hold names"),
        (0, {"skip": None}, TypeError, "skip must hold names"),
    ],
)
def test_a_refusal_changes_nothing(value, options, error, message):
    model = tiny()
    model.lm_head.weight.data[50, 7] = value
    before = [(type(m), set(vars(m))) for m in model.modules()]
    with pytest.raises(error, match=message):
        quantize(model, **options)
    assert [(type(m), set(vars(m))) for m in model.modules()] == before


def test_nothing_to_swap_is_a_warning_and_no_model_an_error():
    model = quantize(quantize(tiny()))
    with pytest.warns(UserWarning, match="no layer that it can put in q4_0"):
        quantize(model, "q4_0")
    with pytest.raises(TypeError, match="model must be"):
        quantize("a name")


def test_a_model_that_shares_the_config_does_not_change():
    model = tiny()
    other = type(model)(model.config)
    before = other.config.to_dict(), other.config._attn_implementation
    quantize(model)
    assert (other.config.to_dict(), other.config._attn_implementation) == before
    assert model.model.layers[0].self_attn.config is model.config
