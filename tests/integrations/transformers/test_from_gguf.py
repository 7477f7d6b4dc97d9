"""`from_gguf`, on files that the gguf package writes from stock models."""

import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

from kernel_loader import QuantizedWeight  # noqa: E402
from kernel_loader.extensions.ops.quantized.samples import Draw, random_weight  # noqa: E402
from kernel_loader.extensions.shared.blocks.formats import FORMATS  # noqa: E402
from kernel_loader.integrations.transformers import from_gguf  # noqa: E402
from kernel_loader.nn import QuantizedLinear  # noqa: E402
from tests.support.quantized_models import assert_answers_alike, logits, tiny  # noqa: E402

WIDE = dict(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
MIXED = dict(token_embd="q6_k", attn_q="q4_k", attn_k="q5_0", attn_v="q5_k", ffn_up="q5_1")
MIXED |= dict(ffn_gate="q4_1", ffn_down="q6_k", output="q4_0")
UP = "blk.0.ffn_up.weight"


def stored(weight, format):
    """Its bytes in a file. The weight becomes what the gguf package reads from those."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    if format.endswith("_k"):  # which that package cannot write
        data = random_weight(Draw(0, torch.float32), format, *weight.shape).to_gguf().numpy()
    else:
        data = gguf.quantize(weight.detach().numpy(), kind)
    weight.data = torch.tensor(gguf.dequantize(data, kind))
    return torch.tensor(data), kind


def write(path, model, formats=None, default="q8_0", metadata=None, change=None):
    config, family = model.config, model.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    tensors = {}
    for key, weight in model.named_parameters():
        name = names.get_name(key, try_suffixes=[".weight", ".bias"])
        format = (formats or {}).get(name.split(".")[-2], default) if weight.dim() == 2 else "f32"
        data, kind = stored(weight, format)
        if family == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensors[name] = data, kind
    if change:
        change(tensors)
    values = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        **(metadata or {}),
    }
    writer = gguf.GGUFWriter(path, values.pop("architecture", family))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(f"{family}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"token {index}" for index in range(config.vocab_size)])
    writer.add_token_types([1] * config.vocab_size)
    writer.add_eos_token_id(2)
    writer.add_eot_token_id(5)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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

    assert type(model) is type(stock) and not model.training
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    for key, weight in stock.state_dict().items():
        owner, _, name = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(owner), name)[:], weight), key
    assert_answers_alike(model, stock)
    assert model.generation_config.eos_token_id == [2, 5]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_formats_that_we_lack_are_unpacked_with_one_warning(tmp_path):
    stock, formats = tiny(**WIDE), {"attn_q": "tq2_0", "ffn_up": "mxfp4", "attn_k": "f16"}
    assert not FORMATS.keys() & formats.values()
    with pytest.warns(UserWarning, match="in mxfp4, tq2_0, for which") as caught:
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
        ({"metadata": {"architecture": "gemma"}}, "architecture is 'gemma'"),
        ({"metadata": {"expert_count": 8}}, "mixture of experts"),
        ({"metadata": {"embedding_length": None}}, "embedding_length is None"),
        ({"metadata": {"block_count": 10**9}}, "tensors for 1000000000 layers"),
        ({"metadata": {"block_count": 1}}, "tensor blk.1.*no place"),
        ({"metadata": {"feed_forward_length": 64}}, "has shape .128, 64., but"),
        ({"metadata": {"attention.head_count_kv": "two"}}, "describes no model"),
        ({"metadata": {"rope.dimension_count": 8}}, "only part of each head"),
        ({"metadata": {"rope.scaling.type": "other"}}, "scaling is 'other'"),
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
