"""Stores what users keep, as written by the library that is imported.

    python -m tests.stored.record tests/stored/COMMIT

Run it once for each release, and commit the folder. test_stored.py opens every such folder.
"""

import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from kernel_loader import KernelLoader, QuantizedWeight, SeqLenInfo, nn, optim
from kernel_loader._cli import main

OPTIMIZERS = {
    "adam": ("FusedAdam", torch.float32, {"weight_decay": 0.1, "amsgrad": True}),
    "adamw": ("FusedAdamW", torch.float32, {}),
    "adamw_with_masters": ("FusedAdamW", torch.bfloat16, {"master_weights": True}),
    "sgd": ("FusedSGD", torch.float32, {"momentum": 0.9, "nesterov": True}),
    "lamb": ("FusedLAMB", torch.float32, {"weight_decay": 0.01}),
}


def kernels():
    return {
        "op": KernelLoader().load("flash_attention"),
        "extension": KernelLoader().load("rms_norm_reference"),
        "preferring": KernelLoader(["*_sdpa"], ["*_xla"], True).load("flash_attention"),
        "padded": SeqLenInfo.materialize(torch.tensor([[0, 1, 1], [1, 1, 1]])),
        "packed": SeqLenInfo.from_lengths([2, 3]),
    }


def layers():
    model = torch.nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8))
    x = torch.randn(3, 8)
    return {"model": model, "x": x, "out": model(x).detach()}


def patched_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    from kernel_loader.integrations.transformers import patch

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model, tokens = patch(LlamaForCausalLM(config).eval()), torch.randint(16, (2, 5))
    found = model(tokens, labels=tokens)
    return {"model": model, "tokens": tokens, "out": [found.logits.detach(), found.loss.detach()]}


def language_model(kind, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    attention = settings.pop("attention", None)
    config = AutoConfig.for_model(kind, **sizes, **tokens, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def with_results(model):
    tokens = torch.randint(16, (2, 5))
    stored = pickle.loads(pickle.dumps(model))  # as it is before its first call
    return {"model": stored, "tokens": tokens, "logits": model(tokens).logits.detach()}


def other_models():
    from kernel_loader.integrations.transformers import patch, register

    register()
    small = {"intermediate_size": 8}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}
    models = {
        "fused_loss": patch(language_model("llama", **small), fused_loss=True),
        "experts": patch(language_model("mixtral", **small, **experts)),
        "attention": language_model("llama", **small, attention="kernel_loader"),
    }
    return {name: with_results(model) for name, model in models.items()}


def quantized_models(checkpoint):
    from kernel_loader.integrations.transformers import quantize

    tied = quantize(language_model("llama", intermediate_size=32, tie_word_embeddings=True))
    transposed = quantize(language_model("gpt2", n_inner=32, n_positions=8), "q4_0")
    tied.save_pretrained(checkpoint)
    models = {"tied": with_results(tied), "transposed": with_results(transposed)}
    return {**models, "state": tied.state_dict()}


def partly_quantized(folder):
    """Releases differ in which of their weights they put in blocks."""
    from transformers import T5Config, T5ForConditionalGeneration

    from kernel_loader.integrations.transformers import quantize

    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    sizes = dict(vocab_size=32, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    models = {
        "mixture": language_model("mixtral", intermediate_size=32, **experts),
        "t5": T5ForConditionalGeneration(T5Config(**sizes)).eval(),
    }
    found, tokens = {}, torch.randint(16, (2, 5))
    for name, model in models.items():
        quantize(model).save_pretrained(folder / name)
        given = dict.fromkeys(["input_ids", "decoder_input_ids"][: 1 + (name == "t5")], tokens)
        found[name] = {"model": pickle.loads(pickle.dumps(model)), "state": model.state_dict()}
        found[name] |= {"given": given, "logits": model(**given).logits.detach()}
    return found


def quantized_layer():
    weight = QuantizedWeight.quantize(torch.randn(5, 32), "q4_0")
    layer, x = nn.QuantizedLinear(weight, torch.randn(5)), torch.randn(3, 32)
    found = {"weight": weight, "values": weight.dequantize(), "x": x, "out": layer(x).detach()}
    return {**found, "layer": layer, "state": layer.state_dict()}


def diffusers_layer():
    from diffusers.models.attention_processor import Attention

    from kernel_loader.integrations.diffusers import enable

    layer, x = Attention(8, heads=2, dim_head=4), torch.randn(1, 6, 8)
    enable(layer, KernelLoader(["*_sdpa"]))
    return {"layer": layer, "x": x, "out": layer(x).detach()}


def optimizer_run(kind, dtype, settings):
    """The state after two steps, and where a third one leads."""
    params = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((3, 4), (5,))]
    optimizer = getattr(optim, kind)(params, lr=0.1, **settings)
    for _ in range(3):
        state = pickle.loads(pickle.dumps(optimizer.state_dict()))
        whole = pickle.loads(pickle.dumps(optimizer))
        before = [param.detach().clone() for param in params]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    grads, after = [param.grad for param in params], [param.detach() for param in params]
    return dict(kind=kind, state=state, whole=whole, params=before, grads=grads, after=after)


def tuning_file(destination):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KERNEL_LOADER_CACHE"] = cache
        ops = ["rms_norm", "rotary_embedding", "cross_entropy", "moe_dispatch"]
        main(["tune", *ops, "--dtype", "float32", "--seconds", "0.002"])
        shutil.copy(*Path(cache, "tuning").glob("*.json"), destination)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.save(kernels(), folder / "kernels.pt")
    torch.save(layers(), folder / "layers.pt")
    torch.save(patched_model(), folder / "patched_model.pt")
    torch.save(other_models(), folder / "other_models.pt")
    torch.save(quantized_models(folder / "checkpoint"), folder / "quantized_models.pt")
    torch.save(partly_quantized(folder), folder / "partly_quantized.pt")
    torch.save(quantized_layer(), folder / "quantized_layer.pt")
    torch.save(diffusers_layer(), folder / "diffusers_layer.pt")
    runs = {name: optimizer_run(*recipe) for name, recipe in OPTIMIZERS.items()}
    torch.save(runs, folder / "optimizers.pt")
    tuning_file(folder / "tuning.json")
