"""The config of a model, from the metadata of its GGUF file."""

from collections.abc import Collection
from typing import Any

from transformers import AutoConfig

from kernel_loader.integrations.transformers.gguf.rotary import rope_parameters
from kernel_loader.integrations.transformers.gguf.settings import Settings

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_SCALES = ("logit_scale", "embedding_scale", "residual_scale", "attention.output_scale")
# Many files name no key for the token that ends a turn, so other readers go by its text too.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<EOT>"}
_END_TOKENS |= {"<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}


def check_supported(metadata: dict[str, Any]) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ValueError(f"its general.type is {kind!r}, so it holds no whole model")
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"its architecture is {architecture!r}; it must be one of {known}")
    if metadata.get(f"{architecture}.expert_count"):
        raise ValueError(
            "it is a mixture of experts, by its expert_count; only dense ones are read"
        )
    if (version := metadata.get("general.quantization_version", 2)) != 2:
        raise ValueError(f"its general.quantization_version is {version}; only 2 is read")


def config_of(metadata: dict[str, Any], names: Collection[str], vocabulary: int) -> Any:
    """`names` are those of the file's tensors."""
    family = metadata["general.architecture"]
    own = Settings(metadata, family)
    settings = {name: own.number(key) for key, name in _REQUIRED.items()}
    if (layers := settings["num_hidden_layers"]) > len(names):
        raise ValueError(f"it has {len(names)} tensors for {layers} layers")
    heads, width = settings["num_attention_heads"], settings["hidden_size"]
    head_dim = own.number("attention.key_length", width // heads)
    if own.number("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rope.dimension_count rotates only part of each head")
    settings.update(
        num_key_value_heads=own.number("attention.head_count_kv", heads),
        head_dim=head_dim,
        vocab_size=vocabulary,
        tie_word_embeddings="output.weight" not in names,
        rope_parameters=rope_parameters(own, settings["max_position_embeddings"]),
        **_token_ids(metadata, vocabulary),
    )
    biases = {}
    if family != "qwen2":  # whose biases are fixed
        biases["attention_bias"] = "blk.0.attn_q.bias" in names
    if family == "llama":
        biases["mlp_bias"] = "blk.0.ffn_up.bias" in names
    window, is_windowed = _window(own, layers, settings["max_position_embeddings"])
    if window and family == "llama":  # transformers calls a Llama with a window Mistral
        if any(biases.values()) or not all(is_windowed):
            own.refuse("attention.sliding_window", window)
        family, biases, settings["sliding_window"] = "mistral", {}, window
    elif window:
        kinds = ["sliding_attention" if one else "full_attention" for one in is_windowed]
        settings.update(use_sliding_window=True, sliding_window=window, layer_types=kinds)
    _refuse_what_is_left(own, width, head_dim)
    return AutoConfig.for_model(family, **settings, **biases)


def _window(own: Settings, layers: int, context: int) -> tuple[int | None, list[bool]]:
    """Its size, and the layers that have it. A pattern of n leaves each nth layer without."""
    window = own.number("attention.sliding_window", context)
    pattern = own.take("attention.sliding_window_pattern", 0)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in range(layers)]
    if not isinstance(pattern, list) or len(pattern) != layers:
        own.refuse("attention.sliding_window_pattern", pattern)
    return (window if window < context and any(pattern) else None), pattern


def _refuse_what_is_left(own: Settings, width: int, head_dim: int) -> None:
    # The tensors give the first. No layer reads the second, and pooling comes after the model.
    own.ignore("vocab_size", "attention.layer_norm_epsilon", "pooling_type")
    own.require("attention.causal", True)
    own.require("attention.scale", head_dim**-0.5, 0)
    own.require("embedding_length_out", width, 0)
    own.require("tensor_data_layout", "reference", "Meta AI original pth")
    for key in ("value_length", "key_length_swa", "value_length_swa"):
        own.require(f"attention.{key}", head_dim, 0)
    own.require("rope.dimension_count_swa", head_dim, 0)
    for key in _SCALES:
        own.require(key, 1, 0)
    own.refuse_the_rest()


def _token_ids(metadata: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """Generation stops at the end of a text, of a turn or of a message."""
    ids = {
        name: metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "padding", "eos", "eot", "eom")
    }
    tokens = metadata.get("tokenizer.ggml.tokens", [])[:vocabulary]
    named = [index for index, text in enumerate(tokens) if text in _END_TOKENS]
    ends = [
        end
        for end in dict.fromkeys([ids["eos"], ids["eot"], ids["eom"], *named])
        if end is not None
    ]
    return {
        "bos_token_id": ids["bos"],
        "pad_token_id": ids["padding"],
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }
