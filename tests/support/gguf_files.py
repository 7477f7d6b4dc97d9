"""Writing stock models as GGUF files, with the gguf package."""

import gguf
import torch

from kernel_loader.extensions.ops.quantized.samples import Draw, random_weight

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "gpt_oss": "gpt-oss"}


def stored(weight, format):
    """Its bytes in a file. The weight becomes what the gguf package reads from those."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    if format.endswith("_k"):  # which that package cannot write
        data = random_weight(Draw(0, torch.float32), format, *weight.flatten(0, -2).shape)
        data = data.to_gguf().unflatten(0, weight.shape[:-1]).numpy()
    else:
        data = gguf.quantize(weight.detach().numpy(), kind)
    weight.data = torch.tensor(gguf.dequantize(data, kind))
    return torch.tensor(data), kind


def write(
    path, model, formats=None, default="q8_0", metadata=None, change=None, more=None, **split
):
    """`change` amends the tensors, and `more` the writer. Experts are left to `change`."""
    config, family = (
        model.config,
        ARCHITECTURES.get(model.config.model_type, model.config.model_type),
    )
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for key, weight in model.named_parameters():
        if ".experts." in key:
            continue
        spelling = key.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
        name = names.get_name(spelling, try_suffixes=[".weight", ".bias"])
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
        "rope.freq_base": float(config.rope_parameters.get("rope_theta", 1e6)),
        **(metadata or {}),
    }
    writer = gguf.GGUFWriter(path, values.pop("architecture", family), **split)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(f"{family}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"token {index}" for index in range(config.vocab_size)])
    writer.add_token_types([1] * config.vocab_size)
    writer.add_eos_token_id(2)
    writer.add_eot_token_id(5)
    if more:
        more(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
