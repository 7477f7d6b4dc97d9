"""Tiny models for `quantize` and `from_gguf`, and how their answers are compared."""

import torch
import transformers

from kernel_loader import record_calls

SIZES = dict(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
IDS = torch.randint(3, 100, (2, 24), generator=torch.Generator().manual_seed(0))


def tiny(family="llama", auto="AutoModelForCausalLM", **settings):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **settings})
    model = getattr(transformers, auto).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name:  # which start as constants
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def logits(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(IDS, **extra)[0].float()


def assert_answers_alike(model, stock, error=0.03):
    """Each product rounds its input to 8 bits, at up to 1%, and a few follow each other."""
    with record_calls() as calls:
        ours = logits(model)
    expected = logits(stock)
    assert calls.counts["quantized_linear_cpu"] + calls.counts["fused_linear_cpu"] > 0
    assert (ours - expected).norm() < error * expected.norm()


def resident_bytes(model):
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
