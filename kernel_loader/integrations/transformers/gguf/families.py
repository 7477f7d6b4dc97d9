"""The architectures that are read: each one's config, and how its files lay tensors out.

Where a file cannot state a setting, such as whether experts' weights are normalised, the value is
that of the family's published models, which llama.cpp assumes too.
"""

from collections.abc import Callable
from typing import NamedTuple

from kernel_loader.integrations.transformers.gguf import layouts, parts
from kernel_loader.integrations.transformers.gguf.parts import Config
from kernel_loader.integrations.transformers.gguf.rotary import LOG_MULTIPLIER, yarn_magnitude
from kernel_loader.integrations.transformers.gguf.settings import Settings

_SHARED_WIDTH = "expert_shared_feed_forward_length"
_MAMBA = "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state mamba_d_conv"


def _llama(own: Settings) -> Config:
    """Mistral's and Mixtral's files have this architecture too."""
    config = parts.dense(own, "llama")
    window = parts.one_window(own, config)
    if own.has("ffn_gate_inp.weight"):
        config |= parts.experts(own, "num_local_experts", normalised=True)
        return config | {"model_type": "mixtral", "sliding_window": window}
    if window and any(parts.biases(own).values()):
        own.refuse(parts.WINDOW, window)
    extras = {"model_type": "mistral", "sliding_window": window}
    return config | (extras if window else parts.biases(own))


def _mistral3(own: Settings) -> Config:
    config = parts.dense(own, "mistral")
    rope = config["rope_parameters"]
    if (multiplier := own.number(LOG_MULTIPLIER, 0)) and rope["rope_type"] == "yarn":
        rope["attention_factor"] /= yarn_magnitude(rope["factor"], multiplier)
    if rope["rope_type"] == "yarn" and (beta := own.number("attention.temperature_scale", 0)):
        config["model_type"], rope["llama_4_scaling_beta"] = "ministral3", beta
        own.require("attention.temperature_length", rope["original_max_position_embeddings"], 0)
    return config | {"sliding_window": parts.one_window(own, config)}


def _phi3(own: Settings) -> Config:
    config = parts.dense(own, "phi3", rotates_part=True)
    context = config["max_position_embeddings"]
    original = config["rope_parameters"].get("original_max_position_embeddings", context)
    config.update(original_max_position_embeddings=original)
    return config | {"sliding_window": parts.one_window(own, config)}


def _gemma(own: Settings) -> Config:
    return parts.dense(own, "gemma")


def _gemma2(own: Settings) -> Config:
    config = parts.dense(own, "gemma2") | parts.windows(own, 4096, period=2)
    config["attn_logit_softcapping"] = own.number("attn_logit_softcapping", 50.0)
    config["final_logit_softcapping"] = own.number("final_logit_softcapping", 30.0)
    return config | _gemma_scale(own, config, layers_of_27b=46)


def _gemma3(own: Settings) -> Config:
    local = {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", 10000.0)}
    config = parts.dense(own, "gemma3_text")
    ropes = {"sliding_attention": local, "full_attention": config["rope_parameters"]}
    if size := own.count(parts.WINDOW, 0):
        config |= parts.windows(own, size, period=6)
    else:
        config["layer_types"] = ["full_attention"] * own.layers
    config["rope_parameters"] = ropes
    config["final_logit_softcapping"] = own.number("final_logit_softcapping", 0) or None
    return config | _gemma_scale(own, config, layers_of_27b=62)


def _gemma_scale(own: Settings, config: Config, layers_of_27b: int) -> Config:
    """Files do not hold it, and only the largest model does not go by its heads' width."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    scalar = by_width if own.layers == layers_of_27b else config["head_dim"]
    own.require("attention.scale", scalar**-0.5, 0)
    return {"query_pre_attn_scalar": scalar}


def _qwen(own: Settings) -> Config:
    config = parts.dense(own, own.file.architecture)
    if windows := parts.optional_windows(own, config):
        config.update(windows, use_sliding_window=True)
    if config["model_type"] == "qwen3":  # Qwen2's biases are fixed
        config["attention_bias"] = parts.has_attention_bias(own)
    return config


def _qwen_experts(own: Settings, *, normalised: bool, shared: bool) -> Config:
    """Early files state only a dense width, which the experts that are used add up to."""
    config = parts.experts(own, "num_experts", normalised=normalised)
    dense = own.count("feed_forward_length", 0)
    each = dense // config["num_experts_per_tok"]
    config["moe_intermediate_size"] = own.count("expert_feed_forward_length", each or None)
    if shared:
        config["shared_expert_intermediate_size"] = own.count(_SHARED_WIDTH, dense or None)
    return config | {"norm_topk_prob": normalised}


def _qwen2_moe(own: Settings) -> Config:
    config = parts.decoder(own, "qwen2_moe") | {"qkv_bias": parts.has_attention_bias(own)}
    return config | _qwen_experts(own, normalised=False, shared=True)


def _qwen3_moe(own: Settings) -> Config:
    config = parts.decoder(own, "qwen3_moe") | {"attention_bias": parts.has_attention_bias(own)}
    return config | _qwen_experts(own, normalised=True, shared=False)


def _delta_rule(own: Settings, model_type: str) -> Config:
    config = parts.decoder(own, model_type, rotates_part=True)
    config |= parts.recurrence(
        own,
        "linear_num_value_heads linear_value_head_dim linear_num_key_heads linear_key_head_dim "
        "linear_conv_kernel_dim",
    )
    flags = own.flags("attention.recurrent_layers", own.count("full_attention_interval", 4))
    return config | {"layer_types": parts.layer_types(flags, "linear_attention")}


def _qwen3_next(own: Settings) -> Config:
    return _delta_rule(own, "qwen3_next") | _qwen_experts(own, normalised=True, shared=True)


def _qwen3_5(own: Settings) -> Config:
    own.ignore("rope.dimension_sections")  # an image's axes, which are all alike for text
    if own.file.architecture == "qwen35":
        width = own.count("feed_forward_length")
        return _delta_rule(own, "qwen3_5_text") | {"intermediate_size": width}
    return _delta_rule(own, "qwen3_5_moe_text") | _qwen_experts(own, normalised=True, shared=True)


def _olmoe(own: Settings) -> Config:
    return parts.dense(own, "olmoe") | parts.experts(own, "num_experts", normalised=False)


def _gpt_oss(own: Settings) -> Config:
    config = parts.decoder(own, "gpt_oss") | parts.windows(own, own.count(parts.WINDOW), period=2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    config["intermediate_size"] = own.count("expert_feed_forward_length")
    return config | parts.experts(own, "num_local_experts", normalised=True)


def _deepseek(own: Settings) -> Config:
    # Later files state the latent's lengths, with one key head, and the heads' under other keys.
    key, value = (own.count(f"attention.{name}_length") for name in ("key", "value"))
    key = own.count("attention.key_length_mla", key)
    value = own.count("attention.value_length_mla", value)
    own.ignore(parts.KEY_HEADS)
    own.require("rope.scaling.attn_factor", 1)
    own.require("attention.scale", 0)
    rotated = own.count("rope.dimension_count")
    usual = parts.SIGMOID if own.has("exp_probs_b.bias") else parts.SOFTMAX
    if (gating := own.count("expert_gating_func", usual)) not in (parts.SOFTMAX, parts.SIGMOID):
        own.refuse("expert_gating_func", gating)
    if gating == parts.SOFTMAX:
        own.require("expert_weights_norm", False)
    model_type = "deepseek_v2" if gating == parts.SOFTMAX else "deepseek_v3"
    config = parts.dense(own, model_type, head_dim=rotated) | parts.grouped_experts(own, gating)
    if gating == parts.SOFTMAX and config["n_group"] > 1:
        config["topk_method"] = "group_limited_greedy"
    rope = config["rope_parameters"]
    if (multiplier := own.number(LOG_MULTIPLIER, 0)) and rope["rope_type"] == "yarn":
        rope["attention_factor"] /= yarn_magnitude(rope["factor"])  # it moves to the scores
        rope["mscale"] = rope["mscale_all_dim"] = multiplier / 0.1
    return config | {
        "first_k_dense_replace": own.count("leading_dense_block_count", 0),
        "q_lora_rank": own.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": own.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
    }


def _granite(own: Settings) -> Config:
    own.require("rope.scaling.finetuned", True)  # here it says whether positions rotate at all
    config = _granite_scales(own, parts.dense(own, "granite"))
    if not own.has("ffn_gate_inp.weight"):
        return config | parts.biases(own)
    config |= parts.experts(own, "num_local_experts", normalised=True)
    config.update(model_type="granitemoe", attention_bias=parts.has_attention_bias(own))
    if shared := own.count(_SHARED_WIDTH, 0):
        config.update(model_type="granitemoeshared", shared_intermediate_size=shared)
    return config


def _granite_hybrid(own: Settings) -> Config:
    is_recurrent = [not heads for heads in own.by_layer(parts.KEY_HEADS)]
    if not (rotates := own.take("rope.scaling.finetuned", True)):
        own.ignore("rope.dimension_count")
    config = _granite_scales(own, parts.dense(own, "granitemoehybrid"))
    config |= parts.recurrence(own, _MAMBA) | {"num_local_experts": 0, "num_experts_per_tok": 0}
    if own.has("ffn_gate_inp.weight"):
        config |= parts.experts(own, "num_local_experts", normalised=True)
    inner = config["mamba_n_heads"] * config["mamba_d_head"]
    return config | {
        "layer_types": parts.layer_types(is_recurrent, "linear_attention"),
        "position_embedding_type": "rope" if rotates else "nope",
        "attention_bias": parts.has_attention_bias(own),
        "shared_intermediate_size": own.count(_SHARED_WIDTH, config["intermediate_size"]),
        "mamba_expand": parts.expansion(own, inner, config["hidden_size"]),
        "mamba_conv_bias": own.has("ssm_conv1d.bias"),
    }


def _granite_scales(own: Settings, config: Config) -> Config:
    return config | {
        "attention_multiplier": own.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": own.number("embedding_scale", 1.0),
        "residual_multiplier": own.number("residual_scale", 1.0),
        "logits_scaling": own.number("logit_scale", 1.0),
    }


def _lfm2(own: Settings) -> Config:
    is_convolution = [not heads for heads in own.by_layer(parts.KEY_HEADS)]
    config = parts.dense(own, "lfm2")
    config.update(
        norm_eps=config.pop("rms_norm_eps"),
        layer_types=parts.layer_types(is_convolution, "conv"),
        conv_L_cache=own.count("shortconv.l_cache"),
        conv_bias=own.has("shortconv.conv.bias"),
    )
    if own.file.architecture == "lfm2":
        return config | {"block_auto_adjust_ff_dim": False}
    config |= parts.experts(own, "num_experts", normalised=True, gating=parts.SIGMOID)
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": own.count("leading_dense_block_count", 0),
        "moe_intermediate_size": own.count("expert_feed_forward_length"),
        "use_expert_bias": own.has("exp_probs_b.bias"),
    }


def _nemotron_h(own: Settings) -> Config:
    """Each layer is of one kind alone, and none rotates."""
    own.ignore("rope.freq_base", "rope.dimension_count", "rope.scaling.finetuned")
    feeding = "moe" if own.has("ffn_gate_inp.weight") else "mlp"
    kinds = zip(own.by_layer(parts.KEY_HEADS), own.by_layer("feed_forward_length"), strict=True)
    config = parts.attention(own) | parts.recurrence(
        own, "mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel"
    )
    if feeding == "moe":
        config |= parts.grouped_experts(own, parts.SIGMOID)
        config["moe_shared_expert_intermediate_size"] = own.count(_SHARED_WIDTH)
        config["moe_latent_size"] = own.count("moe_latent_size", 0) or None
    epsilon = own.number(parts.EPSILON, 0) or own.number("attention.layer_norm_epsilon")
    return config | {
        "model_type": "nemotron_h",
        "layers_block_type": [
            feeding if feeds else "full_attention" if attends else "linear_attention"
            for attends, feeds in kinds
        ],
        "intermediate_size": own.count("feed_forward_length"),
        "layer_norm_epsilon": epsilon,
        "use_conv_bias": own.has("ssm_conv1d.bias"),
        "mlp_bias": own.has("ffn_up.bias"),
    }


def _falcon_h1(own: Settings) -> Config:
    """The model's multipliers are already in the file's weights."""
    config = parts.dense(own, "falcon_h1") | parts.recurrence(own, _MAMBA) | parts.biases(own)
    return config | {
        "mamba_d_ssm": config["mamba_n_heads"] * config["mamba_d_head"],
        "mamba_conv_bias": own.has("ssm_conv1d.bias"),
        "mamba_rms_norm": own.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
    }


def _mamba2(own: Settings) -> Config:
    own.ignore("context_length")
    config = parts.recurrence(own, "num_heads head_dim n_groups state_size conv_kernel")
    width = own.count("embedding_length")
    return config | {
        "model_type": "mamba2",
        "num_hidden_layers": own.layers,
        "hidden_size": width,
        "expand": parts.expansion(own, config["num_heads"] * config["head_dim"], width),
        "layer_norm_epsilon": own.number(parts.EPSILON),
        "use_conv_bias": own.has("ssm_conv1d.bias"),
    }


class Family(NamedTuple):
    config: Callable[[Settings], Config]
    undo: tuple[layouts.Layout, ...] = ()
    overflows_float16: bool = False


_PAIRED, _OFFSET = (layouts.paired_heads,), (layouts.offset_norms,)
FAMILIES = {
    "llama": Family(_llama, _PAIRED),
    "mistral3": Family(_mistral3, _PAIRED),
    "phi3": Family(_phi3),
    "gemma": Family(_gemma, _OFFSET),
    "gemma2": Family(_gemma2, _OFFSET, overflows_float16=True),
    "gemma3": Family(_gemma3, _OFFSET, overflows_float16=True),
    "qwen2": Family(_qwen),
    "qwen3": Family(_qwen),
    "qwen2moe": Family(_qwen2_moe),
    "qwen3moe": Family(_qwen3_moe),
    "qwen3next": Family(_qwen3_next, (*_OFFSET, layouts.grouped_projections)),
    "qwen35": Family(_qwen3_5, (*_OFFSET, layouts.tiled_values)),
    "qwen35moe": Family(_qwen3_5, (*_OFFSET, layouts.tiled_values)),
    "olmoe": Family(_olmoe),
    "gpt-oss": Family(_gpt_oss, (layouts.interleaved_gates,)),
    "deepseek2": Family(_deepseek),
    "granite": Family(_granite, _PAIRED),
    "granitemoe": Family(_granite, _PAIRED),
    "granitehybrid": Family(_granite_hybrid, _PAIRED),
    "lfm2": Family(_lfm2),
    "lfm2moe": Family(_lfm2),
    "nemotron_h": Family(_nemotron_h, _PAIRED),
    "nemotron_h_moe": Family(_nemotron_h, _PAIRED),
    "falcon-h1": Family(_falcon_h1),
    "mamba2": Family(_mamba2),
}
