"""A tiny random model of any architecture of transformers, and ways to run it."""

import contextlib
import dataclasses
import inspect

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

VOCABULARY, LENGTH, WINDOW = 96, 14, 5
_MOST_PARAMETERS = 8_000_000
_HEADS = {  # the first that a model type has is built
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
    64: "max_position_embeddings n_positions max_source_positions",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size intermediate_size d_ff "
    "ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size image_size "
    "shared_expert_intermediate_size shared_intermediate_size word_embed_proj_dim lru_width "
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size "
    "out_hidden_size projection_dim pooler_hidden_size mamba_d_ssm",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim",
    8: "head_dim d_kv d_head global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim "
    "kv_channels hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim patch_size "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size swa_head_dim "
    "linear_head_dim",
    WINDOW: "sliding_window attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim linear_num_value_heads mamba_n_heads index_topk swa_num_attention_heads "
    "linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some architectures default to None for these, and then fail.
_NEEDED = dict(head_dim=8, vocab_size=VOCABULARY, num_key_value_heads=2, num_experts_per_tok=2)
_NEEDED.update(n_routed_experts=4, n_shared_experts=1, sliding_window=WINDOW)
_HYBRIDS = dict(attn_layer_indices=[1], attn_layer_period=2, attn_layer_offset=1)
_HYBRIDS.update(block_types=["recurrent", "attention"])
SCALES = dict.fromkeys(("initializer_range", "init_std"), 0.2)  # so that a wrong mask shows
TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
MODEL_TYPES = sorted({name for names in _HEADS.values() for name in names})
# Their default configurations are fetched from the hub, or need timm.
_NEVER_BUILT = ("timm", "edgetam", "pe_")


def build(model_type):
    """The model and its `results`. Raises what transformers does if no settings here suit it."""
    if model_type.startswith(_NEVER_BUILT):
        raise ValueError("it cannot be configured offline")
    with contextlib.suppress(Exception):
        return _built(model_type, {})
    return _built(model_type, _NEEDED)


def tiny(model_type, attention="eager", needed=None, **changes):
    """The same weights at each call."""
    head = next(head for head, names in _HEADS.items() if model_type in names)
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**{**_settings(kind(), needed or {}), **changes})
    torch.manual_seed(0)
    auto = getattr(transformers, head)
    return auto.from_config(config, attn_implementation=attention).float().eval()


def _built(model_type, needed):
    with torch.device("meta"):
        parameters = tiny(model_type, needed=needed).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"it has {parameters} parameters")
    model = tiny(model_type, needed=needed)
    return model, results(model)


def _settings(default, needed):
    """Only those that are to change, so that the config derives the rest anew."""
    declared = {field.name for field in dataclasses.fields(default)}
    wanted = {**SIZES, **SCALES}
    settings = {
        name: value
        for name, value in wanted.items()
        if name in declared and type(vars(default).get(name)) in (int, float)
    }
    fixed = {**TOKENS, **_HYBRIDS, **needed}
    settings.update({name: value for name, value in fixed.items() if name in declared})
    if "kv_lora_rank" in settings:  # latent attention has a key head for each query head
        settings["num_key_value_heads"] = 4
    if "num_kv_shared_layers" in declared:
        kinds = ["sliding_attention", "full_attention"] * 2
        settings.update(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)
    elif "layer_types" in declared and "num_hidden_layers" in settings and default.layer_types:
        kinds = list(dict.fromkeys(default.layer_types))
        kinds = kinds if len(kinds) > 1 else kinds * 2
        settings.update(num_hidden_layers=len(kinds), layer_types=kinds)
    rope = vars(default).get("rope_parameters") or {}
    if "mrope_section" in rope or _has_three_axes(default):
        rope = {**rope, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        settings["rope_parameters"] = rope
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            settings[name] = type(part)(**_settings(part, needed))
    return settings


def _has_three_axes(config):
    return "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())


def _takes(model, name):
    return name in inspect.signature(model.forward).parameters


def _inputs(model, padding=None):
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values" and not _takes(model, "input_ids"):
        return {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 4000, generator=generator)}
    if model.main_input_name == "input_features":
        bins, places = model.config.num_mel_bins, model.config.max_source_positions
        inputs = {"input_features": torch.randn(2, bins, 2 * places, generator=generator)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (2, 9), generator=generator)
        return inputs
    ids = torch.randint(3, VOCABULARY, (2, LENGTH), generator=generator)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if padding:
        inputs["attention_mask"][1, slice(0, 4) if padding == "left" else slice(-4, None)] = 0
    if model.config.is_encoder_decoder and _takes(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = ids[:, :9].flip(1)
    if _takes(model, "return_loss"):  # two towers, as in CLIP
        inputs["pixel_values"] = torch.randn(2, 3, 32, 32, generator=generator)
    return inputs


def _output(model, inputs, **options):
    """At the real positions; the others hold whatever a query that sees no key gives."""
    out = model(**inputs, **options)[0]
    real = inputs.get("attention_mask")
    return out[real.bool()] if real is not None and out.shape[:2] == real.shape else out


@torch.no_grad()
def forward(model):
    return _output(model, _inputs(model))


@torch.no_grad()
def padded(model):
    side = "left" if model.can_generate() and not model.config.is_encoder_decoder else "right"
    return _output(model, _inputs(model, side))


def gradients(model):
    """Of the model's own loss where it has one. Evaluation mode keeps dropout out."""
    inputs = _inputs(model, "right")
    if _takes(model, "labels") and "input_ids" in inputs:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        loss = model(**inputs, labels=inputs.get("decoder_input_ids", labels)).loss
    else:
        out = _output(model, inputs).flatten()
        loss = out @ torch.arange(len(out)).sin()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


@torch.no_grad()
def last_logits(model):
    if not _takes(model, "logits_to_keep"):
        raise TypeError("it has no logits_to_keep")
    return model(**_inputs(model), logits_to_keep=4).logits


def _generation(padding, **options):
    def run(model):
        inputs = _inputs(model, padding)
        inputs.pop("decoder_input_ids", None)
        settings = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1)
        settings.update(return_dict_in_generate=True, output_logits=True, disable_compile=True)
        return torch.stack(model.generate(**inputs, **settings, **options).logits)

    return run


@torch.no_grad()
def flattened(model):
    """Two documents in one row: told by position ids to eager attention, by lengths to ours."""
    ids, ends = _inputs(model)["input_ids"][:1], torch.tensor([0, 8, LENGTH], dtype=torch.int32)
    positions = torch.cat([torch.arange(8), torch.arange(LENGTH - 8)])[None]
    lengths = dict(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=8, max_length_k=8)
    eager = model.config.get_text_config()._attn_implementation == "eager"
    out = model(input_ids=ids, position_ids=positions, use_cache=not eager, **lengths)[0]
    if eager:
        alone = torch.cat([model(input_ids=part)[0] for part in (ids[:, :8], ids[:, 8:])], 1)
        torch.testing.assert_close(out, alone, rtol=1e-3, atol=1e-3)
    return out


@torch.no_grad()
def attention_weights(model):
    out = model(**_inputs(model, "right"), output_attentions=True)
    weights = tree_leaves([out[name] for name in out if "attentions" in name])
    return torch.cat([x.flatten() for x in weights if isinstance(x, torch.Tensor)])


RUNS = {
    "forward": forward,
    "padded": padded,
    "gradients": gradients,
    "logits_to_keep": last_logits,
    "dynamic cache": _generation("left"),
    "static cache": _generation(None, cache_implementation="static"),
    "flattened": flattened,
    "attention weights": attention_weights,
}


def results(model):
    """Of the runs that stock transformers can do with this model."""
    found = {}
    for name, run in RUNS.items():
        torch.manual_seed(0)
        with contextlib.suppress(Exception) if found else contextlib.nullcontext():
            tensor = run(model)
            if not tensor.isfinite().all():
                raise ValueError("its output is not finite")
            found[name] = tensor
    return found
