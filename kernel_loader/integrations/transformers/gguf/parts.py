"""The settings of the parts that families share, as transformers spells them."""

from typing import Any

from kernel_loader.integrations.transformers.gguf.rotary import rope_parameters
from kernel_loader.integrations.transformers.gguf.settings import Settings

Config = dict[str, Any]
SOFTMAX, SIGMOID = 1, 2  # the values of expert_gating_func
EPSILON, KEY_HEADS = "attention.layer_norm_rms_epsilon", "attention.head_count_kv"
WINDOW = "attention.sliding_window"


def attention(own: Settings, head_dim: int | None = None) -> Config:
    """The sizes. A `head_dim` is given where the file's own lengths mean something else."""
    width, heads = own.count("embedding_length"), own.count("attention.head_count")
    head_dim = head_dim or own.count("attention.key_length", width // heads)
    for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
        own.require(key, head_dim, 0)
    own.require("attention.rope_pattern", [True] * own.layers)
    return {
        "num_hidden_layers": own.layers,
        "max_position_embeddings": own.count("context_length"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": own.count(KEY_HEADS, heads),
        "head_dim": head_dim,
    }


def decoder(
    own: Settings, model_type: str, *, rotates_part: bool = False, head_dim: int | None = None
) -> Config:
    """Rotary attention and RMS norms. `rotates_part` says that the model can leave part alone."""
    config = attention(own, head_dim)
    head_dim = config["head_dim"]
    rotated = own.count("rope.dimension_count", head_dim)
    own.require("rope.dimension_count_swa", rotated, 0)
    if rotated > head_dim or rotated % 2:
        own.refuse("rope.dimension_count", rotated)
    rope = rope_parameters(own, config["max_position_embeddings"], rotated)
    if rotates_part:  # the model rounds the product down
        share = rotated / head_dim
        is_exact = int(head_dim * share) == rotated
        rope["partial_rotary_factor"] = share if is_exact else (rotated + 0.5) / head_dim
    elif rotated != head_dim:
        raise ValueError("its rope.dimension_count rotates only part of each head")
    config.update(model_type=model_type, rms_norm_eps=own.number(EPSILON), rope_parameters=rope)
    return config


def dense(own: Settings, model_type: str, **options: Any) -> Config:
    config = decoder(own, model_type, **options)
    return config | {"intermediate_size": own.count("feed_forward_length")}


def biases(own: Settings) -> Config:
    return {"attention_bias": has_attention_bias(own), "mlp_bias": own.has("ffn_up.bias")}


def has_attention_bias(own: Settings) -> bool:
    return own.has("attn_q.bias") or own.has("attn_qkv.bias")


def layer_types(flags: list[bool], kind: str) -> list[str]:
    return [kind if flag else "full_attention" for flag in flags]


def windows(own: Settings, size: int, period: int = 0) -> Config:
    """The defaults are for a file that does not say. `period` leaves each nth layer without."""
    size, flags = own.count(WINDOW, size), own.flags(f"{WINDOW}_pattern", period)
    return {"sliding_window": size, "layer_types": layer_types(flags, "sliding_attention")}


def optional_windows(own: Settings, config: Config) -> Config:
    """Nothing, if no token is ever outside one."""
    found = windows(own, context := config["max_position_embeddings"])
    matters = found["sliding_window"] < context and "sliding_attention" in found["layer_types"]
    return found if matters else {}


def one_window(own: Settings, config: Config) -> int | None:
    """For a model whose layers are all alike."""
    found = optional_windows(own, config)
    if "full_attention" in found.get("layer_types", ()):
        own.refuse(WINDOW, found["sliding_window"])
    return found.get("sliding_window")


def experts(own: Settings, count: str, *, normalised: bool, gating: int = SOFTMAX) -> Config:
    """`count` is the model's name for their number. The others say how the model routes."""
    own.require("expert_weights_norm", normalised)
    own.require("expert_gating_func", gating, 0)
    total, used = own.count("expert_count"), own.count("expert_used_count")
    if used > total:
        own.refuse("expert_used_count", used)
    return {count: total, "num_experts_per_tok": used}


def grouped_experts(own: Settings, gating: int) -> Config:
    """DeepSeek's routing, which first chooses among groups of experts."""
    normalised = bool(own.take("expert_weights_norm"))
    config = experts(own, "n_routed_experts", normalised=normalised, gating=gating)
    groups = own.count("expert_group_count", 1)
    used = own.count("expert_group_used_count", 1 if groups == 1 else None)
    if config["n_routed_experts"] % groups or used > groups:
        own.refuse("expert_group_count", groups)
    return config | {
        "norm_topk_prob": normalised,
        "n_group": groups,
        "topk_group": used,
        "routed_scaling_factor": float(own.number("expert_weights_scale", 1.0)),
        "moe_intermediate_size": own.count("expert_feed_forward_length"),
        "n_shared_experts": own.count("expert_shared_count"),
    }


def recurrence(own: Settings, names: str) -> Config:
    """`names` are the model's for: heads, their width, groups, the state, and the kernel."""
    heads, inner = own.count("ssm.time_step_rank"), own.count("ssm.inner_size")
    groups = own.count("ssm.group_count")
    if inner % heads or heads % groups:
        own.refuse("ssm.time_step_rank", heads)
    sizes = heads, inner // heads, groups, own.count("ssm.state_size"), own.count("ssm.conv_kernel")
    return dict(zip(names.split(), sizes, strict=True))


def expansion(own: Settings, inner: int, width: int) -> int:
    if inner % width:
        own.refuse("ssm.inner_size", inner)
    return inner // width
