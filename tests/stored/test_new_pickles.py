"""A pickle made today names no module that may move."""

import io
import pickle

import pytest
import torch

import kernel_loader
from kernel_loader import KernelLoader, NoKernelError, QuantizedWeight, SeqLenInfo, nn, optim
from tests.stored.record import language_model

LASTING = {"kernel_loader", "kernel_loader.nn", "kernel_loader.optim", "kernel_loader._stored"}


def error():
    with pytest.raises(NoKernelError) as raised:
        KernelLoader().load("rms_norm_cpu")(torch.ones(2, 4, dtype=torch.float64))
    return raised.value


def encoder():
    return torch.nn.TransformerEncoderLayer(32, 2, 64)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_attention_heads=2)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def mixture():
    pytest.importorskip("transformers")
    experts = dict(num_local_experts=2, num_experts_per_tok=1, num_key_value_heads=2)
    return language_model("mixtral", intermediate_size=32, **experts)


THINGS = {
    "kernel": lambda: KernelLoader().load("rms_norm"),
    "error": error,
    "lengths": lambda: SeqLenInfo.from_lengths([2, 3]),
    "weight": lambda: QuantizedWeight.quantize(torch.ones(2, 32)),
    "layers": lambda: [nn.Linear(2, 2), nn.LayerNorm(2), nn.RMSNorm(2)],
    "optimizer": lambda: optim.FusedAdamW(encoder().parameters()),
    "patched": lambda: kernel_loader.patch(encoder()),
    "quantized": lambda: kernel_loader.quantize(encoder()),
    "patched llama": lambda: kernel_loader.patch(llama(), fused_loss=True),
    "quantized llama": lambda: kernel_loader.quantize(llama()),
    "quantized mixture": lambda: kernel_loader.quantize(mixture()),
}


@pytest.mark.parametrize("name", THINGS)
def test_a_new_pickle_names_only_lasting_modules(name):
    modules = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(THINGS[name]()))).load()
    ours = {module for module in modules if module.startswith("kernel_loader")}
    assert ours and ours <= LASTING
