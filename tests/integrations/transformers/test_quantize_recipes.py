"""Which format each weight gets, and quantizing while `from_pretrained` loads floats."""

import copy
import pickle
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader import QuantizedWeight  # noqa: E402
from kernel_loader._patching.quantizing import on_load  # noqa: E402
from kernel_loader._patching.quantizing.layers import formats_of  # noqa: E402
from kernel_loader.integrations.transformers import describe, quantize  # noqa: E402
from tests.support.quantized_models import IDS, assert_answers_alike, logits, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*does not speed them up")


def t5():
    return tiny("t5", "AutoModelForSeq2SeqLM", d_ff=64, num_hidden_layers=1, num_decoder_layers=1)


def lopsided_gpt2():
    """As in the real one, the last norm makes a few inputs of the head large."""
    model = tiny("gpt2", num_hidden_layers=1)
    model.transformer.ln_f.weight.data[[5, 40]] = 30
    return model


def load(kind, folder, format="q8_0", skip=(), **options):
    config = {"quant_method": "kernel_loader", "format": format, "skip": skip}
    return kind.from_pretrained(folder, quantization_config=config, **options)


def test_q4_k_m_mixes_formats_as_gguf_files_do():
    model = tiny(num_hidden_layers=8, hidden_size=32, intermediate_size=256)
    stock = copy.deepcopy(model)
    formats = formats_of(quantize(model, "Q4_K_M"))
    assert_answers_alike(model, stock, error=0.15)

    assert (formats.pop("model.embed_tokens"), formats.pop("lm_head")) == ("q5_0", "q8_0")
    for place in range(8):
        kinds = ("mlp.down_proj", "self_attn.v_proj")
        found = [formats.pop(f"model.layers.{place}.{kind}") for kind in kinds]
        assert found == (["q6_k", "q8_0"] if place in (0, 3, 6, 7) else ["q4_k", "q5_0"])
    assert [*formats.values()] == ["q5_0"] * 8 * 5


def test_a_tied_embedding_has_the_format_of_a_head_and_positions_stay_in_floats():
    model = quantize(tiny("gpt2", num_hidden_layers=1), "q4_k_m")
    assert model.transformer.wte.format == model.lm_head.format == "q8_0"
    assert "transformer.wpe" not in formats_of(model)
    assert "not quantized: it is no table of tokens" in describe(model)


@pytest.mark.parametrize("format", ["q8_0", "q5_0"])
def test_a_head_is_rounded_for_the_inputs_that_its_norm_makes_large(format):
    model = lopsided_gpt2()
    x, matrix = model.transformer.ln_f(torch.randn(50, 64)), model.lm_head.weight.detach()
    plain, ours = QuantizedWeight.quantize(matrix, format), quantize(model, format).lm_head.weight
    plain_error, error = ((x @ (each.dequantize() - matrix).T).norm() for each in (plain, ours))
    assert error < 0.5 * plain_error


def test_every_product_of_t5_runs_on_blocks(monkeypatch):
    model = t5()
    stock = copy.deepcopy(model)
    assert quantize(model).encoder.block[0].layer[1].DenseReluDense.wo.format == "q8_0"
    monkeypatch.setattr(QuantizedWeight, "dequantize", None)
    assert_answers_alike(model, stock)


@pytest.mark.parametrize("stored_in_blocks", [False, True])
def test_t5s_wo_gives_float32_in_a_float16_model(stored_in_blocks, tmp_path):
    model = t5()
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    (quantize(model) if stored_in_blocks else model).save_pretrained(tmp_path)
    loader = type(model).from_pretrained if stored_in_blocks else load
    loaded = loader(*[type(model)][stored_in_blocks:], tmp_path, dtype=torch.float16)

    x = torch.randn(2, 64)
    exact = model.encoder.block[0].layer[1].DenseReluDense(x)
    assert exact.abs().max() > torch.finfo(torch.float16).max
    layer = pickle.loads(pickle.dumps(loaded)).encoder.block[0].layer[1].DenseReluDense
    for run in (layer, torch.compile(layer, backend="eager")):
        assert (run(x.half()) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("make", "format", "skip", "dtype"),
    [
        (lambda: tiny(intermediate_size=256), "q4_k_m", "layers.1.mlp", torch.bfloat16),
        (lopsided_gpt2, "q4_1", (), torch.float32),
        (lambda: tiny(tie_word_embeddings=True), "q8_0", ["lm_head"], torch.float32),
        (t5, "q8_0", (), torch.float32),
        (lambda: tiny("mixtral", num_local_experts=3), "q4_k_m", (), torch.float32),
    ],
    ids=["llama", "gpt2", "tied floats", "t5", "experts"],
)
def test_loading_gives_what_quantize_does(make, format, skip, dtype, tmp_path, monkeypatch):
    model, floats, encoded = make(), [], on_load._encoded
    model.save_pretrained(tmp_path)

    def watched(matrix, *others):
        assert not any(earlier() for earlier in floats)
        floats.append(weakref.ref(matrix.untyped_storage()))
        return encoded(matrix, *others)

    monkeypatch.setattr(on_load, "_encoded", watched)
    auto = transformers.AutoModelForSeq2SeqLM if make is t5 else transformers.AutoModelForCausalLM
    loaded, report = load(auto, tmp_path, format, skip, dtype=dtype, output_loading_info=True)
    expected = quantize(auto.from_pretrained(tmp_path, dtype=dtype), format, skip=skip)

    assert not any(report.values())
    packed = {id(layer._packed) for layer in loaded.modules() if hasattr(layer, "_packed")}
    assert len(floats) == len(packed)
    assert describe(loaded) == describe(expected)
    assert loaded.config.to_dict() == expected.config.to_dict()
    loaded.save_pretrained(tmp_path / "blocks")
    for other in (loaded, auto.from_pretrained(tmp_path / "blocks")):
        assert torch.equal(logits(other), logits(expected))


def test_a_head_waits_for_a_norm_that_cannot_be_read_ahead(tmp_path):
    model = lopsided_gpt2()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(load(type(model), tmp_path)), logits(quantize(model)))


def test_a_head_that_the_checkpoint_lacks_is_drawn_and_then_quantized(tmp_path):
    tiny(auto="AutoModel").save_pretrained(tmp_path)
    loaded = load(transformers.LlamaForCausalLM, tmp_path)
    assert loaded.lm_head.format == "q8_0"
    assert 0.015 < loaded.lm_head.weight.dequantize().std() < 0.025


def test_loading_refuses_bad_input(tmp_path):
    model = tiny()
    model.lm_head.weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path)
    for options, error, message in [
        ({}, ValueError, "lm_head.weight.*not finite"),
        ({"format": "q3"}, ValueError, "format is 'q3'"),
        ({"skip": "nothing"}, ValueError, "skip has 'nothing'"),
        ({"vocab_size": 96}, RuntimeError, "ignore_mismatched_sizes"),
    ]:
        with pytest.raises(error, match=message):
            load(type(model), tmp_path, **options)
    misspelt = {"quant_method": "kernel_loader", "fromat": "q4_0"}
    with pytest.raises(TypeError, match="has 'fromat'"):
        type(model).from_pretrained(tmp_path, quantization_config=misspelt)


@pytest.mark.parametrize("tied", [False, True])
def test_prompt_tuning_finds_the_embedding(tied):
    peft = pytest.importorskip("peft")
    model = quantize(tiny(num_hidden_layers=1, tie_word_embeddings=tied))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = peft.get_peft_model(model, config)
    tuned(IDS, labels=IDS).loss.backward()
    assert tuned.word_embeddings is model.model.embed_tokens
    assert tuned.prompt_encoder["default"].embedding.weight.grad.any()
