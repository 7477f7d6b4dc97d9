"""Quantized models with checkpoints, peft, `Trainer`, pipelines and published weights."""

import copy
import subprocess
import sys
from pydoc_data.topics import topics  # English that comes with Python

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from kernel_loader import QuantizedWeight, record_calls  # noqa: E402
from kernel_loader.integrations.transformers import quantize  # noqa: E402
from kernel_loader.nn import QuantizedLinear  # noqa: E402
from tests.support.new_transformers import told, without  # noqa: E402
from tests.support.quantized_models import (  # noqa: E402
    IDS,
    assert_answers_alike,
    logits,
    resident_bytes,
    tiny,
)

UP = "model.layers.0.mlp.up_proj.weight"
load = transformers.AutoModelForCausalLM.from_pretrained


def test_a_checkpoint_holds_ggufs_bytes_once_and_loads_in_other_ways(tmp_path):
    model = tiny(tie_word_embeddings=True)
    blocks = QuantizedWeight.quantize(model.get_parameter(UP), "q4_0").to_gguf()
    quantize(model, "q4_0", skip="o_proj").save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(stored[UP], blocks)
    assert stored.keys() == dict(tiny(tie_word_embeddings=True).named_parameters()).keys()

    assert torch.equal(
        logits(transformers.AutoModel.from_pretrained(tmp_path)), logits(model.model)
    )
    other = load(tmp_path, dtype=torch.bfloat16, attn_implementation="eager", device_map="cpu")
    assert (other.lm_head.weight.dtype, other.config._attn_implementation) == (
        torch.bfloat16,
        "eager",
    )
    assert_answers_alike(other, model)
    load(tmp_path).save_pretrained(tmp_path / "again", max_shard_size="20KB")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


@pytest.mark.parametrize("earlier", ["q8_0", "q4_0", None])
def test_the_state_that_is_given_is_saved(tmp_path, earlier):
    best = tiny(tie_word_embeddings=True)
    state = (quantize(best, earlier) if earlier else best).state_dict()
    keys, model = [*state], quantize(tiny(tie_word_embeddings=True))
    config = model.config.quantization_config
    model.save_pretrained(tmp_path / "named", state_dict=state)
    model.save_pretrained(tmp_path / "placed", True, state)
    for folder in ("named", "placed"):
        assert torch.equal(logits(load(tmp_path / folder)), logits(best))
    assert ([*state], model.config.quantization_config) == (keys, config)


@pytest.mark.filterwarnings("ignore:.*does not speed them up")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: quantize(model.model),
        lambda model: quantize(model.model.layers[1].mlp, "q4_0"),
        lambda model: quantize(model.lm_head),
        lambda model: setattr(model, "lm_head", QuantizedLinear.from_linear(model.lm_head)),
        lambda model: quantize(model).lm_head.requires_grad_(),
        lambda model: quantize(model).requires_grad_(),
        lambda model: quantize(model).dequantize(),
    ],
)
def test_a_model_with_any_part_in_blocks_loads_again(tmp_path, change, tied):
    model = tiny(tie_word_embeddings=tied)
    change(model)
    for part in (model, model.model):
        part.save_pretrained(tmp_path)
        loaded, report = type(part).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(loaded.state_dict(), part.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("unfrozen", [False, True])
def test_a_model_that_holds_torchs_attention_loads_again(tmp_path, unfrozen):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)
    model, pixels = quantize(transformers.SiglipVisionModel(config).eval()), torch.randn(2, 3, 8, 8)
    (attention,) = (m for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention))
    assert attention.in_proj_weight.format == "q8_0"
    attention.requires_grad_(unfrozen)
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded(pixels).pooler_output, model(pixels).pooler_output)


def test_without_transformers_quantizers_a_model_is_still_quantized_and_saved(tmp_path, registry):
    ours = ["kernel_loader.integrations.transformers.quantized.quantizer"]
    with without("transformers.quantizers:register_quantizer", ours), told("will not load"):
        model = quantize(quantize(tiny()))
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("key", [UP, "model.embed_tokens.weight"])
@pytest.mark.parametrize(
    "damage", [None, lambda b: b[:, :34], lambda b: b | 0x7C, lambda b: b[:, :64] / 9]
)
def test_a_checkpoint_with_bad_blocks_is_refused(tmp_path, key, damage):
    quantize(tiny(tie_word_embeddings=True)).save_pretrained(tmp_path)
    stored = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    blocks = stored.pop(key)
    if damage:
        stored[key] = damage(blocks).contiguous()
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises((ValueError, RuntimeError), match=r"the checkpoint|mismatched"):
        load(tmp_path)


@pytest.mark.slow
def test_a_new_process_refuses_the_checkpoint_until_it_has_imported_us(tmp_path):
    model = quantize(tiny("gemma2"))
    model.save_pretrained(tmp_path)
    torch.save((model, IDS, logits(model)), tmp_path / "pickle")
    script = """if True:
        import sys, pytest, torch
        from transformers import AutoModelForCausalLM
        with pytest.raises(RuntimeError, match="mismatched"):
            AutoModelForCausalLM.from_pretrained(sys.argv[1])
        model, ids, expected = torch.load(sys.argv[1] + "/pickle", weights_only=False)
        for model in (model, AutoModelForCausalLM.from_pretrained(sys.argv[1])):
            with torch.no_grad():
                assert torch.equal(model(ids).logits, expected)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_gets_the_float_models_gradients_and_merges_after_dequantize(family):
    peft = pytest.importorskip("peft")
    model, adapted = quantize(tiny(family, tie_word_embeddings=True)), []
    for base in (model, copy.deepcopy(model).dequantize()):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted.append(peft.get_peft_model(base, config).eval())
        adapted[-1](IDS, labels=IDS).loss.backward()
    ours, stock = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        for each in adapted
    )
    assert (ours - stock).norm() < 0.03 * stock.norm()
    assert_answers_alike(*adapted)

    with pytest.raises(RuntimeError, match="dequantize"):
        adapted[0].merge_adapter()
    adapted[0].dequantize()
    merged = adapted[0].merge_and_unload()
    torch.testing.assert_close(logits(merged), logits(adapted[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("handed_on", [copy.deepcopy, lambda model: model], ids=["copy", "itself"])
def test_lora_merges_into_a_transposed_layer_that_was_unfrozen(handed_on):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["attn.c_proj"], init_lora_weights=False)  # square
    model = handed_on(peft.get_peft_model(quantize(tiny("gpt2")), config)).eval()
    want = logits(model.requires_grad_(True))
    torch.testing.assert_close(logits(model.merge_and_unload()), want, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "saved"),
    [("llama", "lm_head"), ("llama", "embed_tokens"), ("gpt2", "mlp")],
)
def test_pefts_modules_to_save_train_and_load_again(tmp_path, family, saved):
    peft = pytest.importorskip("peft")
    model, adapted = quantize(tiny(family, tie_word_embeddings=True)), []
    untouched = copy.deepcopy(model)
    for base in (model, copy.deepcopy(model).dequantize()):
        torch.manual_seed(1)
        config = peft.LoraConfig(modules_to_save=[saved], ensure_weight_tying="embed" in saved)
        adapted.append(peft.get_peft_model(base, config).eval())
        adapted[-1](IDS, labels=IDS).loss.backward()
    ours, stock = (
        {n: p.grad for n, p in each.named_parameters() if p.requires_grad and "to_save" in n}
        for each in adapted
    )
    assert ours and ours.keys() == stock.keys()
    assert all((ours[name] - stock[name]).norm() < 0.05 * stock[name].norm() for name in stock)

    torch.optim.SGD(adapted[0].parameters(), 1.0).step()
    with adapted[0].disable_adapter():
        torch.testing.assert_close(logits(adapted[0]), logits(untouched), rtol=0, atol=0.01)
    adapted[0].save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(untouched, tmp_path)
    assert torch.equal(logits(again), logits(adapted[0]))


def test_pefts_preparation_turns_checkpointing_on():
    peft = pytest.importorskip("peft")
    model, runs = peft.prepare_model_for_kbit_training(quantize(tiny())), []
    tuned = peft.get_peft_model(model, peft.LoraConfig()).train()
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    tuned(IDS, labels=IDS, use_cache=False).loss.backward()
    assert len(runs) == 2
    assert all(p.grad is not None for p in tuned.parameters() if p.requires_grad)


def test_adapters_that_came_first_stay_in_floats():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=32, init_lora_weights=False))
    stock = copy.deepcopy(model)
    attention = quantize(model).base_model.model.model.layers[0].self_attn
    assert type(attention.k_proj) is QuantizedLinear
    assert not any(isinstance(layer, QuantizedLinear) for layer in attention.q_proj.modules())
    assert_answers_alike(model, stock)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")
def test_trainer_trains_lora_which_loads_again(tmp_path):
    peft = pytest.importorskip("peft")
    base = quantize(tiny(tie_word_embeddings=True))
    untouched = copy.deepcopy(base)
    options = transformers.TrainingArguments(
        tmp_path,
        max_steps=5,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
    )
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(base, options)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    data = [{"input_ids": row, "labels": row} for row in IDS]
    with record_calls() as calls:
        transformers.Trainer(model, options, train_dataset=data).train()

    assert calls.counts["quantized_linear_cpu"] > 0
    assert model.eval()(IDS, labels=IDS).loss < untouched(IDS, labels=IDS).loss - 0.01
    again = peft.PeftModel.from_pretrained(untouched, tmp_path / "checkpoint-5")
    assert torch.equal(logits(again), logits(model))


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity_in_under_a_third_of_the_memory():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pipeline = transformers.pipeline("text-generation", name, dtype=torch.float32, device="cpu")
    model = pipeline.model
    prose = " ".join(topics["objects"].split() + topics["execmodel"].split())
    ids = pipeline.tokenizer(prose, return_tensors="pt").input_ids[:, :1024].view(4, 256)

    @torch.no_grad()
    def measure():
        return model(ids, labels=ids).loss.exp().item(), resident_bytes(model)

    stock_perplexity, stock_bytes = measure()
    assert quantize(pipeline) is pipeline
    with record_calls() as calls:
        perplexity, size = measure()
    print(f"perplexity {stock_perplexity:.3f}, {perplexity:.3f}; bytes {stock_bytes}, {size}")

    assert calls.counts["quantized_linear_cpu"] > 0
    assert perplexity == pytest.approx(stock_perplexity, rel=0.01)
    assert size < 0.3 * stock_bytes
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = pipeline(chat, max_new_tokens=12, do_sample=False)
    assert "Paris" in answer["generated_text"][-1]["content"]
