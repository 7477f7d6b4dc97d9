"""The config of a model, from the metadata of its GGUF file."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_REQUIRED = (
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.layer_norm_rms_epsilon",
)
_YARN_SETTINGS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_READ_SCALINGS = {"rope.scaling.type", "rope.scaling.factor", "rope.scaling.finetuned"}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config_of(metadata: dict[str, Any], names: Collection[str], vocabulary: int) -> Any:
    """`names` are those of the file's tensors."""
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    for key in _REQUIRED:
        if not isinstance(own.get(key), int | float) or not own[key] > 0:
            raise ValueError(f"its {architecture}.{key} is {own.get(key)}, not a positive number")
    if own["block_count"] > len(names):
        raise ValueError(f"it has {len(names)} tensors for {own['block_count']} layers")
    renames = GGUF_CONFIG_MAPPING[architecture]
    settings = {name: own[key] for key, name in renames.items() if name and key in own}
    heads = settings["num_attention_heads"]
    head_dim = own.get("attention.key_length", settings["hidden_size"] // heads)
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError(f"it rotates only part of each head, which {architecture} models do not")
    settings.setdefault("num_key_value_heads", heads)
    theta = settings.pop("rope_theta", 10000.0)
    settings.update(
        head_dim=head_dim,
        vocab_size=vocabulary,
        tie_word_embeddings="output.weight" not in names,
        rope_parameters={"rope_theta": theta, **_rope_scaling(own)},
        **_token_ids(metadata),
    )
    if architecture != "qwen2":  # whose biases are fixed
        settings["attention_bias"] = "blk.0.attn_q.bias" in names
    if architecture == "llama":
        settings["mlp_bias"] = "blk.0.ffn_up.bias" in names
    return AutoConfig.for_model(architecture, **settings)


def check_supported(metadata: dict[str, Any]) -> None:
    architecture = metadata["general.architecture"]
    if architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"its architecture is {architecture!r}; it must be one of {known}")
    if metadata.get(f"{architecture}.expert_count"):
        raise ValueError("it is a mixture of experts; only dense models are read")
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of a split file; join them with llama-gguf-split --merge")


def divide_frequencies(config: Any, factors: Tensor) -> None:
    """From Llama 3.1 on, a file holds a divisor for each rotary frequency, and not the formula."""
    if factors.shape != (config.head_dim // 2,) or not (factors > 0).all():
        raise ValueError("its rope_freqs.weight is not a positive factor for each frequency")
    if config.rope_parameters["rope_type"] != "default":
        raise ValueError("it scales its rotary frequencies in two ways at once")
    theta = config.rope_parameters["rope_theta"]
    wanted = theta ** (-torch.arange(len(factors)) / len(factors)) / factors
    trial = copy.deepcopy(config)
    trial.rope_parameters.update(rope_type="llama3", factor=factors.max().item(), **_LLAMA3)
    if torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](trial)[0], wanted, rtol=1e-5, atol=0):
        config.rope_parameters = trial.rope_parameters
    else:  # LongRoPE takes any divisors
        config.rope_parameters.update(
            rope_type="longrope",
            short_factor=factors.tolist(),
            long_factor=factors.tolist(),
            factor=1.0,
            original_max_position_embeddings=config.max_position_embeddings,
        )


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 0.0))
    for key in own:
        if key.startswith("rope.scaling.") and key not in {*_READ_SCALINGS, *_YARN_SETTINGS}:
            raise ValueError(f"its rotary scaling has a setting that is not supported: {key}")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling is {kind!r}; it must be none, linear or yarn")
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default"}
    yarn = {name: own[key] for key, name in _YARN_SETTINGS.items() if key in own and kind == "yarn"}
    return {"rope_type": kind, "factor": factor, **yarn}


def _token_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    """Generation stops at the end of a text, of a turn or of a message."""
    ids = {
        name: metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "padding", "eos", "eot", "eom")
    }
    ends = [*dict.fromkeys(ids[name] for name in ("eos", "eot", "eom") if ids[name] is not None)]
    return {
        "bos_token_id": ids["bos"],
        "pad_token_id": ids["padding"],
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }
