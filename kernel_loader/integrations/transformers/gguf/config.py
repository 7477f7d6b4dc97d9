"""The config of a model, from the metadata of its GGUF file."""

from typing import Any

from transformers import AutoConfig

from kernel_loader.integrations.transformers.gguf.families import FAMILIES, Family
from kernel_loader.integrations.transformers.gguf.file import EMBEDDING, HEAD, GgufFile
from kernel_loader.integrations.transformers.gguf.parts import WINDOW, Config, optional_windows
from kernel_loader.integrations.transformers.gguf.rotary import FREQUENCIES, divide_frequencies
from kernel_loader.integrations.transformers.gguf.settings import Settings

_SCALES = ["logit_scale", "embedding_scale", "residual_scale", "attention.output_scale"]
_SCALES += ["expert_weights_scale", "expert_group_count", "expert_group_used_count"]
# Writers state these for parts that a model lacks too. Its tensors would show such a part.
_SIZES = ["vocab_size", "feed_forward_length", "expert_shared_feed_forward_length"]
_SIZES += ["ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.group_count"]
_SIZES += ["ssm.time_step_rank"]
# Many files name no key for the token that ends a turn, so other readers go by its text too.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<EOT>"}
_END_TOKENS |= {"<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
_END_TOKENS |= {"<eos>", "[EOS]", "[EOT]", "<|return|>", "<|call|>"}


def family_of(file: GgufFile) -> Family:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"its general.type is {kind!r}, so it holds no whole model")
    if file.architecture not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise ValueError(f"its architecture is {file.architecture!r}; it must be one of {known}")
    if (version := file.metadata.get("general.quantization_version", 2)) != 2:
        raise ValueError(f"its general.quantization_version is {version}; only 2 is read")
    if rotations := [key for key in file.metadata if key.startswith("prism.hadamard.")]:
        raise ValueError(f"its weights are rotated, by {rotations[0]}, which is not supported")
    return FAMILIES[file.architecture]


def config_of(file: GgufFile, family: Family) -> Any:
    if EMBEDDING not in file.shapes:
        raise ValueError(f"it has no tensor {EMBEDDING}")
    own, vocabulary = Settings(file), file.shapes[EMBEDDING][0]
    settings = family.config(own)
    _refuse_what_is_left(own, settings)
    settings.update(vocab_size=vocabulary, tie_word_embeddings=HEAD not in file.shapes)
    config = AutoConfig.for_model(**settings, **_token_ids(file.metadata, vocabulary))
    if FREQUENCIES in file.shapes and "rope_type" in settings.get("rope_parameters", ()):
        divide_frequencies(config, file.take(FREQUENCIES))
    return config


def _refuse_what_is_left(own: Settings, settings: Config) -> None:
    # No layer reads the first, and pooling comes after the model.
    own.ignore("attention.layer_norm_epsilon", "pooling_type", *_SIZES)
    own.require("attention.causal", True)
    own.require("attention.scale", settings["head_dim"] ** -0.5, 0)
    own.require("embedding_length_out", settings["hidden_size"], 0)
    own.require("tensor_data_layout", "reference", "Meta AI original pth")
    if "max_position_embeddings" in settings and (found := optional_windows(own, settings)):
        own.refuse(WINDOW, found["sliding_window"])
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
    named = {text: index for index, text in enumerate(tokens) if text in _END_TOKENS}
    # gpt-oss ends its reasoning with <|end|>, and answers after it.
    goes_on = named.get("<|end|>") if {"<|return|>", "<|call|>"} <= named.keys() else None
    ends = [
        end
        for end in dict.fromkeys([ids["eos"], ids["eot"], ids["eom"], *named.values()])
        if end not in (None, goes_on)
    ]
    return {
        "bos_token_id": ids["bos"],
        "pad_token_id": ids["padding"],
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }
