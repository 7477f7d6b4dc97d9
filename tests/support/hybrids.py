"""Tiny models with recurrent layers."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

_COMMON = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, initializer_range=0.2)
_COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
_ATTENTION = dict(intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
_DELTA = _ATTENTION | dict(head_dim=8, layer_types=["linear_attention", "full_attention"])
_DELTA |= dict(linear_num_key_heads=2, linear_key_head_dim=8)
_DELTA |= dict(linear_num_value_heads=4, linear_value_head_dim=12)
_SCAN = _ATTENTION | dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=4)
FAMILIES = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | dict(mlp_only_layers=[0, 1]),
    "lfm2": _ATTENTION | dict(layer_types=["conv", "full_attention"], block_multiple_of=8),
    "granitemoehybrid": _SCAN
    | dict(layer_types=["mamba", "attention"], num_local_experts=0, shared_intermediate_size=32),
    "nemotron_h": _ATTENTION
    | dict(layers_block_type=["mamba", "mlp", "attention"], num_hidden_layers=3, head_dim=8)
    | dict(mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=8, n_groups=2, chunk_size=4),
    "falcon_h1": _SCAN | dict(mamba_d_ssm=64, mamba_n_groups=2, mamba_rms_norm=True),
    "mamba2": dict(num_heads=4, head_dim=16, state_size=8, n_groups=2, chunk_size=4)
    | dict(time_step_limit=(0.3, 0.9)),
}


def ops_of(family):
    if family == "lfm2":
        return ["causal_conv1d"]
    return ["causal_conv1d", "gated_delta_rule" if "qwen" in family else "selective_scan"]


def tiny(family, **settings):
    """With slow decays, so that a wrong state shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias", ".D")) or "conv" in name.split(".")[-2]:
            weight.data.normal_(-2 * name.endswith("A_log"), 0.5)
    return model
