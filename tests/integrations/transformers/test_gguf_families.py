"""What llama.cpp's converter cannot make by itself: the quantizer's formats, and wrong settings."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

from kernel_loader import QuantizedWeight  # noqa: E402
from kernel_loader.integrations.transformers import from_gguf  # noqa: E402
from tests.support.gguf_files import stored, write  # noqa: E402
from tests.support.quantized_models import assert_answers_alike, logits, tiny  # noqa: E402

EXPERTS = {"expert_count": 2, "expert_used_count": 2, "expert_feed_forward_length": 256}
ONE_LAYER = dict(hidden_size=256, num_hidden_layers=1, num_experts_per_tok=2)


def plus_one(tensors):
    for name, (data, _) in tensors.items():
        data += name.endswith("norm.weight") and "ssm" not in name


def mixture(path, up_format="q5_0", **metadata):
    stock = tiny("qwen3_moe", **ONE_LAYER, num_experts=2, moe_intermediate_size=256)
    stock.model.layers[0].mlp.gate.norm_topk_prob = True
    layer = stock.model.layers[0].mlp.experts
    gate, up = (half.clone() for half in layer.gate_up_proj.data.chunk(2, 1))
    stacks = {"gate": stored(gate, "q5_0"), "up": stored(up, up_format)}
    stacks["down"] = stored(layer.down_proj, "q6_k")
    layer.gate_up_proj.data = torch.cat([gate, up], 1)
    stacks = {f"blk.0.ffn_{name}_exps.weight": stack for name, stack in stacks.items()}
    metadata = EXPERTS | metadata
    return stock, write(path, stock, metadata=metadata, change=lambda t: t.update(stacks))


@pytest.mark.parametrize(("up_format", "joined"), [("q5_0", "q5_0"), ("q4_k", "q8_0")])
def test_experts_stay_in_blocks_and_unlike_halves_meet_in_8_bits(tmp_path, up_format, joined):
    stock, path = mixture(tmp_path / "m.gguf", up_format)
    model = from_gguf(path)
    experts = model.model.layers[0].mlp.experts
    assert (experts.gate_up_blocks.format, experts.down_blocks.format) == (joined, "q6_k")
    assert_answers_alike(model, stock)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_weights_norm", False),
        ("expert_weights_scale", 2.5),
        ("expert_gating_func", 2),
        ("expert_group_count", 2),
        ("expert_used_count", 3),
        ("attention.sliding_window", 4),
    ],
)
def test_routing_or_a_window_that_the_family_lacks_is_refused(tmp_path, key, value):
    with pytest.raises(ValueError, match=f"qwen3moe.{key} is {value}"):
        from_gguf(mixture(tmp_path / "m.gguf", **{key: value})[1])


def test_gpt_oss_keeps_mxfp4_and_goes_on_after_its_reasoning(tmp_path, monkeypatch):
    rope = dict(rope_type="default", rope_theta=1e4)
    sizes = dict(num_local_experts=2, intermediate_size=256, sliding_window=5)
    stock = tiny("gpt_oss", **ONE_LAYER, **sizes, rope_parameters=rope)
    layer = stock.model.layers[0].mlp.experts
    both, down = stored(joined := layer.gate_up_proj.data.mT, "mxfp4"), layer.down_proj.data.mT
    stacks = {"down_exps.weight": stored(down, "mxfp4")}
    stacks["down_exps.bias"] = stored(layer.down_proj_bias, "f32")
    for first, name in enumerate(("gate", "up")):
        stacks[f"{name}_exps.weight"] = both[0][:, first::2], both[1]
        stacks[f"{name}_exps.bias"] = stored(layer.gate_up_proj_bias.data[:, first::2], "f32")
    layer.gate_up_proj.data, layer.down_proj.data = joined.mT, down.mT

    def change(tensors):
        tensors.update({f"blk.0.ffn_{name}": stack for name, stack in stacks.items()})

    def name_tokens(writer):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[5], tokens[7], tokens[9] = "<|end|>", "<|return|>", "<|call|>"

    metadata = EXPERTS | {"attention.sliding_window": 5}
    path = write(tmp_path / "m.gguf", stock, None, "q8_0", metadata, change, name_tokens)
    with monkeypatch.context() as patches:
        patches.delattr(QuantizedWeight, "dequantize")
        model = from_gguf(path)
    assert model.model.layers[0].mlp.experts.gate_up_blocks.format == "mxfp4"
    assert_answers_alike(model, stock)
    assert model.generation_config.eos_token_id == [2, 7, 9]


@pytest.mark.parametrize(("format", "kept"), [("q5_0", "q5_0"), ("q4_k", "q8_0")])
def test_value_heads_go_back_in_order_also_within_a_block(tmp_path, format, kept):
    heads = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_value_head_dim=64)
    types = ["linear_attention", "full_attention"]
    stock = tiny("qwen3_5_text", **heads, linear_key_head_dim=16, layer_types=types)

    def change(tensors):
        plus_one(tensors)
        tensors["blk.0.ssm_a"][0].exp_().neg_()

    metadata = {"conv_kernel": 4, "state_size": 16, "group_count": 2, "time_step_rank": 4}
    metadata = {f"ssm.{key}": value for key, value in {**metadata, "inner_size": 256}.items()}
    metadata |= {"full_attention_interval": 2, "rope.dimension_count": 4}
    path = write(tmp_path / "m.gguf", stock, {"ssm_out": format}, "f32", metadata, change)
    found = from_gguf(path).model.layers[0].linear_attn.out_proj
    dealt = stock.model.layers[0].linear_attn.out_proj.weight.split(64, 1)
    expected = torch.cat([dealt[0], dealt[2], dealt[1], dealt[3]], 1)
    error = 0 if format == kept else expected.abs().max().item() / 250
    assert found.format == kept
    torch.testing.assert_close(found.weight[:], expected, rtol=0, atol=error)


def test_gemma_27b_has_its_own_scale_and_does_not_compute_in_float16(tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=8, num_attention_heads=2, head_dim=4)
    stock = tiny("gemma2", **sizes, num_hidden_layers=46, query_pre_attn_scalar=8)
    model = from_gguf(write(tmp_path / "m.gguf", stock, default="f16", change=plus_one))
    assert (model.dtype, model.config.query_pre_attn_scalar) == (torch.float32, 8)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
