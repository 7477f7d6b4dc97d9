"""`from_gguf`, on files that the gguf package writes from stock models."""

import math
import random
import struct
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

from kernel_loader import QuantizedWeight  # noqa: E402
from kernel_loader.extensions.shared.blocks.formats import FORMATS  # noqa: E402
from kernel_loader.integrations.transformers import from_gguf  # noqa: E402
from kernel_loader.nn import QuantizedLinear  # noqa: E402
from tests.support.gguf_files import write  # noqa: E402
from tests.support.new_transformers import without  # noqa: E402
from tests.support.quantized_models import IDS, assert_answers_alike, logits, tiny  # noqa: E402

WIDE = dict(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
MIXED = dict(token_embd="q6_k", attn_q="q4_k", attn_k="q5_0", attn_v="q5_k", ffn_up="q5_1")
MIXED |= dict(ffn_gate="q4_1", ffn_down="q6_k", output="q4_0")
UP, WINDOW = "blk.0.ffn_up.weight", "attention.sliding_window"
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 128}),
    ],
)
def test_a_file_of_mixed_formats_gives_its_model_in_blocks(tmp_path, monkeypatch, family, settings):
    stock = tiny(family, **{**WIDE, **settings})
    path = write(tmp_path / "model.gguf", stock, MIXED)
    with monkeypatch.context() as patches, warnings.catch_warnings():
        warnings.simplefilter("error")
        patches.delattr(QuantizedWeight, "dequantize")
        model = from_gguf(path)

    assert isinstance(model, type(stock)) and not model.training
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    for key, weight in stock.state_dict().items():
        owner, _, name = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(owner), name)[:], weight), key
    assert_answers_alike(model, stock)
    assert model.generation_config.eos_token_id == [2, 5]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_formats_that_we_lack_are_unpacked_with_one_warning(tmp_path):
    stock, formats = tiny(**WIDE), {"attn_q": "tq2_0", "ffn_up": "tq1_0", "attn_k": "f16"}
    assert not FORMATS.keys() & formats.values()
    with pytest.warns(UserWarning, match="in tq1_0, tq2_0, for which") as caught:
        model = from_gguf(write(tmp_path / "model.gguf", stock, formats))
    assert len(caught) == 1
    attention = model.model.layers[0].self_attn
    assert torch.equal(attention.q_proj.weight, stock.model.layers[0].self_attn.q_proj.weight)
    assert type(attention.v_proj) is QuantizedLinear
    assert_answers_alike(model, stock)


@pytest.mark.parametrize(("format", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_a_file_in_floats_gives_a_float_model(tmp_path, format, dtype):
    stock = tiny(tie_word_embeddings=True)
    model = from_gguf(write(tmp_path / "model.gguf", stock, default=format))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), stock.to(dtype).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rope", "kind"),
    [
        ({"rope_type": "linear"}, "linear"),
        ({"rope_type": "yarn"}, "yarn"),
        ({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, "llama3"),
        ({"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 9.0}, "longrope"),
    ],
)
def test_rotary_scaling_is_kept(tmp_path, rope, kind):
    rope = {**rope, "factor": 8.0, "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    stock = tiny(**WIDE, rope_parameters=rope, max_position_embeddings=65536)
    expected, metadata, extra = stock.model.rotary_emb, {}, {}
    if rope["rope_type"] == "llama3":
        factors = 5e5 ** (-torch.arange(32) / 32) / expected.inv_freq
        extra["rope_freqs.weight"] = factors, gguf.GGMLQuantizationType.F32
    else:
        scaling = {"type": kind, "factor": 8.0, "original_context_length": 8192}
        metadata = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    path = write(tmp_path / "m.gguf", stock, metadata=metadata, change=lambda t: t.update(extra))
    found = from_gguf(path).model.rotary_emb

    assert (found.rope_type, found.attention_scaling) == (kind, expected.attention_scaling)
    torch.testing.assert_close(found.inv_freq, expected.inv_freq, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"architecture": "bert"}}, "architecture is 'bert'"),
        ({"metadata": {"expert_count": 8}}, "llama.expert_count is 8"),
        ({"metadata": {"a_later_setting": 2}}, "a_later_setting is 2"),
        ({"metadata": {"hidden_activation": "relu"}}, "hidden_activation is 'relu'"),
        ({"metadata": {"attention.rope_pattern": [False, False]}}, "rope_pattern is"),
        ({"metadata": {"nextn_predict_layers": 2}}, "nextn_predict_layers is 2"),
        ({"more": lambda w: w.add_uint32("prism.hadamard.version", 1)}, "by prism.hadamard"),
        ({"metadata": {"embedding_length": None}}, "embedding_length is None"),
        ({"metadata": {"block_count": 10**9}}, "tensors for 1000000000 layers"),
        ({"metadata": {"block_count": 1}}, "tensor blk.1.*no place"),
        ({"metadata": {"feed_forward_length": 64}}, "has shape .128, 64., but"),
        ({"metadata": {"attention.head_count_kv": "two"}}, "describes no model"),
        ({"metadata": {"rope.dimension_count": 8}}, "only part of each head"),
        ({"metadata": {"rope.scaling.type": "other"}}, "scaling is 'other'"),
        ({"metadata": {"rope.scaling.attn_factor": 2.0}}, "rope.scaling.attn_factor is 2.0"),
        ({"metadata": {**YARN, "rope.scaling.yarn_ext_factor": 0.5}}, "yarn_ext_factor is 0.5"),
        ({"metadata": {**YARN, "rope.scaling.yarn_log_multiplier": 0.5}}, "log_multiplier is"),
        ({"metadata": {"attention.causal": False}}, "llama.attention.causal is False"),
        ({"metadata": {"attention.scale": 0.5}}, "attention.scale is 0.5"),
        ({"metadata": {"attention.value_length": 8}}, "value_length is 8"),
        ({"metadata": {"attention.max_alibi_bias": 8.0}}, "max_alibi_bias is 8.0"),
        ({"metadata": {"attention.clamp_kqv": 8.0}}, "clamp_kqv is 8.0"),
        ({"metadata": {"final_logit_softcapping": 30.0}}, "softcapping is 30.0"),
        ({"metadata": {"logit_scale": 0.5}}, "logit_scale is 0.5"),
        ({"metadata": {"use_parallel_residual": True}}, "use_parallel_residual is True"),
        ({"metadata": {WINDOW: 4, f"{WINDOW}_pattern": 2}}, "sliding_window is 4"),
        ({"more": lambda writer: writer.add_type("adapter")}, "general.type is 'adapter'"),
        ({"more": lambda writer: writer.add_quantization_version(1)}, "quantization_version is 1"),
        ({"change": lambda tensors: tensors.pop(UP)}, f"no tensor {UP}"),
        ({"change": lambda tensors: tensors[UP][0].fill_(255)}, f"damaged at {UP}"),
        ({"change": lambda t: t["output_norm.weight"][0].fill_(torch.nan)}, "not finite"),
    ],
)
def test_a_file_that_holds_no_such_model_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=f"model.gguf cannot be loaded: .*{message}"):
        from_gguf(write(tmp_path / "model.gguf", tiny(), **options))


def test_a_cut_or_foreign_or_absent_file_is_refused(tmp_path):
    path = write(tmp_path / "model.gguf", tiny())
    whole = path.read_bytes()
    cuts = [0, 3, 10, 30, 500, 2000, 3000, 4000, len(whole) // 2, len(whole) - 40]
    huge = [whole[:start] + b"\xff" * 8 + whole[start + 8 :] for start in (0, 8, 16, 24)]
    for data in (*(whole[:cut] for cut in cuts), *huge):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"model\.gguf cannot be loaded.*damaged or cut short"):
            from_gguf(path)
    with pytest.raises(FileNotFoundError, match="not a file"):
        from_gguf(tmp_path)
    with pytest.raises(TypeError, match="path must be"):
        from_gguf(3)


@pytest.mark.parametrize(
    ("stated", "magnitude"),
    [
        ({"yarn_attn_factor": 1.5}, 1.5),
        ({"yarn_attn_factor": 1.5, "attn_factor": 2.0}, 3.0),
        ({"attn_factor": 0.5, "yarn_ext_factor": 1.0}, 0.5 + 0.05 * math.log(4)),
    ],
)
def test_yarns_attention_factor_is_kept(tmp_path, stated, magnitude):
    rope = dict(rope_type="yarn", factor=4.0, rope_theta=1e4, original_max_position_embeddings=512)
    stock = tiny(rope_parameters={**rope, "attention_factor": magnitude}, initializer_range=0.1)
    stated = {f"rope.scaling.{k}": v for k, v in {**stated, "original_context_length": 512}.items()}
    model = from_gguf(write(tmp_path / "m.gguf", stock, None, "f32", {**YARN, **stated}))
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "pattern", "windowed"),
    [("llama", None, [1, 1]), ("qwen2", 2, [1, 0]), ("qwen3", [False, True], [0, 1])],
)
def test_a_sliding_window_is_kept(tmp_path, family, pattern, windowed):
    weights = tiny(family)
    metadata = {WINDOW: 5, f"{WINDOW}_pattern": pattern}
    model = from_gguf(write(tmp_path / "m.gguf", weights, None, "f32", metadata))
    distance = torch.arange(IDS.shape[1])[:, None] - torch.arange(IDS.shape[1])
    mask = torch.where((distance >= 0) & (distance < 5), 0, -torch.inf)[None, None]
    for layer in (layer for layer, has in zip(weights.model.layers, windowed, strict=True) if has):
        layer.register_forward_pre_hook(
            lambda _, args, keywords: (args, {**keywords, "attention_mask": mask}), with_kwargs=True
        )
    torch.testing.assert_close(logits(model), logits(weights), rtol=1e-4, atol=1e-4)


def test_settings_that_change_nothing_are_taken(tmp_path):
    stock = tiny()
    metadata = {"attention.causal": True, "attention.scale": 0.25, "attention.value_length": 16}
    metadata |= {"attention.head_count_kv": [2, 2], "expert_count": 0, "logit_scale": 0.0}
    metadata |= {WINDOW: 4096, "vocab_size": 100, "trained_by": "someone", "pooling_type": 3}
    model = from_gguf(write(tmp_path / "m.gguf", stock, None, "f32", metadata))
    assert isinstance(model, type(stock))
    torch.testing.assert_close(logits(model), logits(stock))


def test_generation_stops_at_a_token_that_only_the_vocabulary_names(tmp_path):
    def name_tokens(writer):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[7], tokens[9] = "<|eot_id|>", "<|im_end|>"

    model = from_gguf(write(tmp_path / "m.gguf", tiny(), more=name_tokens))
    assert model.generation_config.eos_token_id == [2, 5, 7, 9]
    out = model.generate(IDS[:1, :3], max_new_tokens=4, sequence_bias=[[[7], 1e4]])
    assert out[0, 3:].tolist() == [7]


@pytest.mark.parametrize("alignment", [32, 512])
def test_a_split_file_loads_from_any_part_unless_one_is_wrong(tmp_path, alignment):
    stock = tiny()
    expected = logits(from_gguf(write(tmp_path / "whole.gguf", stock)))
    split = dict(split_max_tensors=12, small_first_shard=True)
    write(tmp_path / "m.gguf", stock, more=lambda w: w.add_custom_alignment(alignment), **split)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    for part in (first, third):
        assert torch.equal(logits(from_gguf(part)), expected)

    write(
        tmp_path / "n.gguf", tiny(attention_bias=True), split_max_tensors=15, small_first_shard=True
    )
    third.write_bytes((tmp_path / f"n{third.name[1:]}").read_bytes())
    with pytest.raises(ValueError, match=r"is of another file, by its split\.tensors"):
        from_gguf(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match=f"part {third.name}: its split.no"):
        from_gguf(first)
    moved = second.rename(tmp_path / "moved.gguf")
    with pytest.raises(ValueError, match=f"part {second.name}: it is missing"):
        from_gguf(first)
    with pytest.raises(ValueError, match="one of 3 parts of a split file"):
        from_gguf(moved)


@pytest.mark.parametrize("count", [2**60, 2**20])
@pytest.mark.parametrize("what", ["tensors", "keys", "items"])
def test_a_count_that_cannot_fit_is_refused_before_it_is_used(tmp_path, what, count):
    counts = {"tensors": 0, "keys": 1, "items": 0, what: count}
    header = struct.pack("<4sIQQ", b"GGUF", 3, counts["tensors"], counts["keys"])
    strings = struct.pack("<Q1sIIQ", 1, b"k", 9, 8, counts["items"])
    (tmp_path / "m.gguf").write_bytes(header + strings + bytes(1 << 20))
    with pytest.raises(ValueError, match=f"it claims {count} {what}"):
        from_gguf(tmp_path / "m.gguf")


def test_any_changed_byte_of_a_header_loads_or_is_a_value_error(tmp_path):
    path = write(tmp_path / "m.gguf", tiny(vocab_size=8, num_hidden_layers=1))
    whole, draws, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(60):
        changed = bytearray(whole)
        changed[draws.randrange(1300)] = draws.randrange(256)
        path.write_bytes(changed)
        try:
            from_gguf(path)
        except ValueError:
            refused += 1
    assert refused > 30


def test_a_transformers_that_lacks_what_it_needs_is_named(tmp_path):
    names = ("model", "config", "families", "parts", "rotary")
    ours = [f"kernel_loader.integrations.transformers.gguf.{name}" for name in names]
    path = write(tmp_path / "m.gguf", tiny())
    gone = without("transformers.modeling_rope_utils:ROPE_INIT_FUNCTIONS", ours)
    with gone, pytest.raises(ImportError, match="from_gguf is not available"):
        from_gguf(path)


def test_a_model_for_another_device_is_built_there_in_blocks(tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf", tiny(**WIDE), MIXED)
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    model = from_gguf(path, device="meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert {(weight.dim(), weight.dtype) for weight in model.parameters()} == {(1, torch.bfloat16)}


def test_a_dtype_is_honoured_and_no_random_number_is_drawn(tmp_path):
    path, state = write(tmp_path / "m.gguf", stock := tiny()), torch.get_rng_state()
    model = from_gguf(path, dtype=torch.bfloat16)
    assert torch.equal(torch.get_rng_state(), state)
    assert model(IDS).logits.dtype == model.dtype == torch.bfloat16
    assert_answers_alike(model, stock)

    write(path, stock, change=lambda tensors: tensors["output_norm.weight"][0].fill_(1e5))
    with pytest.raises(ValueError, match=r"output_norm\.weight has a value that is too large"):
        from_gguf(path, dtype=torch.float16)
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        from_gguf(path, dtype=torch.int8)
    for device in ("nowhere", "cuda:99", 2.5):
        with pytest.raises(ValueError, match=f"device is {device!r}"):
            from_gguf(path, device=device)
