"""Finding each tensor of a model in its file, which must have just those that the model needs."""

import math
import re
from collections.abc import Sequence
from typing import Any

import gguf
import torch

from kernel_loader.integrations.transformers.gguf.file import HEAD, GgufFile, Shape
from kernel_loader.integrations.transformers.gguf.layouts import Layout, decay_rates
from kernel_loader.integrations.transformers.gguf.source import Source, kind_of, row_axis

# By the end of a key. The gguf package knows the others, from the checkpoints that it converts.
_NAMES = {
    ".dt_bias": "ssm_dt.bias",
    ".sinks": "attn_sinks.weight",
    ".router.weight": "ffn_gate_inp.weight",
    ".e_score_correction_bias": "exp_probs_b.bias",
    ".expert_bias": "exp_probs_b.bias",
    ".experts.gate_up_proj": "ffn_gate_up_exps.weight",
    ".experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    ".experts.up_proj": "ffn_up_exps.weight",
    ".experts.down_proj": "ffn_down_exps.weight",
    ".experts.down_proj_bias": "ffn_down_exps.bias",
    ".shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    ".shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
# Models have the first where files may have its halves.
_HALVES = {
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
}
# Files may have the first where models have its pieces.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def sources_of(model: Any, file: GgufFile, layouts: Sequence[Layout]) -> dict[str, Source]:
    """By state-dict key. A tied head has none."""
    keys = _keys_by_name(model, file)
    shapes = {name: _shape_in_files(model, key) for name, key in keys.items()}
    sources = {key: _source(name, shapes, file, model.config) for name, key in keys.items()}
    needed = {name: shape for source in sources.values() for name, shape in source.parts.items()}
    if spare := file.shapes.keys() - needed.keys():
        raise ValueError(f"it has a tensor {min(spare)}, for which the model has no place")
    for name, shape in needed.items():
        if name not in file.shapes:
            raise ValueError(f"it has no tensor {name}")
        if _essence(name, found := file.shapes[name]) != _essence(name, shape):
            raise ValueError(f"{name} has shape {found}, but the metadata calls for {shape}")
    for source in sources.values():
        for layout in (decay_rates, *layouts):
            layout(source, model.config)
    return sources


def is_transposed(model: Any, key: str) -> bool:
    """Some experts hold each matrix as (inputs, outputs)."""
    owner = model.get_submodule(key.rpartition(".")[0])
    return getattr(owner, "is_transposed", False) and not key.endswith("bias")


def _keys_by_name(model: Any, file: GgufFile) -> dict[str, str]:
    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in architectures:
        raise ImportError(f"this gguf package lacks {file.architecture}; run: pip install -U gguf")
    known = gguf.get_tensor_name_map(
        architectures[file.architecture], model.config.num_hidden_layers
    )

    def name_of(key: str) -> str:
        if key == "lm_head.weight":
            return HEAD
        for end, name in _NAMES.items():
            if key.endswith(end) and (layer := re.search(r"\.\d+\.", key)):
                is_shared = getattr(model.config, "num_local_experts", 0)
                return f"blk{layer[0]}{name if is_shared else name.replace('_shexp', '')}"
        spellings = key, key.replace("model.", "backbone.", 1)  # as Nemotron's checkpoints have it
        return next(filter(None, (known.get_name(s, (".weight", ".bias")) for s in spellings)), key)

    keys = {name_of(key): key for key in model.state_dict()}
    if HEAD not in file.shapes:
        del keys[HEAD]
    return keys


def _shape_in_files(model: Any, key: str) -> Shape:
    tensor = model.get_parameter_or_buffer(key)
    return tuple((tensor.mT if is_transposed(model, key) else tensor).shape)


def _source(name: str, shapes: dict[str, Shape], file: GgufFile, config: Any) -> Source:
    kind, shape = kind_of(name), shapes[name]

    def sibling(other: str) -> str:
        return name.replace(f".{kind}.", f".{other}.")

    def with_rows(count: int) -> Shape:
        return (*shape[: row_axis(name)], count, *shape[row_axis(name) + 1 :])

    if name in file.shapes:
        return Source(name, {name: shape})
    if kind in _HALVES:
        half = with_rows(shape[row_axis(name)] // 2)
        return Source(name, {sibling(other): half for other in _HALVES[kind]})
    for whole, pieces in _FUSED.items():
        if kind in pieces and sibling(whole) in file.shapes and sibling(whole) not in shapes:
            counts = [shapes.get(sibling(piece), (0,))[0] for piece in pieces]
            first = sum(counts[: pieces.index(kind)])
            rows = slice(first, first + shape[0])
            return Source(name, {sibling(whole): with_rows(sum(counts))}, rows)
    if kind == "ssm_in" and file.architecture == "qwen3next":
        gates = config.linear_num_value_heads * config.linear_value_head_dim
        counts_of = {"attn_qkv": shape[0] - gates, "attn_gate": gates}
        return Source(name, {sibling(part): with_rows(n) for part, n in counts_of.items()})
    if kind == "attn_kv_b":  # by head, and the keys' half transposed, for use on the latent
        heads, latent = config.num_attention_heads, config.kv_lora_rank
        parts: dict[str, Shape] = {
            sibling("attn_k_b"): (heads, latent, config.qk_nope_head_dim),
            sibling("attn_v_b"): (heads, config.v_head_dim, latent),
        }
        return Source(name, parts, convert=lambda k, v: torch.cat([k.mT, v], 1).flatten(0, 1))
    return Source(name, {name: shape})


def _essence(name: str, shape: Shape) -> Shape:
    """Files add and drop dimensions of 1, and split a Mamba layer's norm by groups."""
    sizes = (math.prod(shape),) if kind_of(name) == "ssm_norm" else shape
    return tuple(size for size in sizes if size != 1)
