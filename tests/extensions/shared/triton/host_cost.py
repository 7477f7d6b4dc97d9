"""What a pass asks of the host, counted on a hollow GPU. Run this module to print the table."""

import collections
import sys
from typing import NamedTuple

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from kernel_loader import patch
from kernel_loader.extensions.runtime import kept
from kernel_loader.integrations.transformers.attention import bias
from tests.extensions.ops.attention.gpus import torch_cuda_stand_in
from tests.extensions.shared.triton.hollow import HollowGpu
from tests.support.accelerator import waits
from tests.support.operators import Operators

LAYERS = 12
SIZES = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    attention_probs_dropout_prob=0.0,  # or stock attention on a CPU would not be one kernel
)


class Cost(NamedTuple):
    launches: int  # of kernels, in the backward pass too
    operators: int  # calls from Python that give a tensor, views among them, and Triton's launches
    waits: int
    python_calls: int


class _Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += torch.is_tensor(result[0] if isinstance(result, tuple) and result else result)
        return result


def python_calls(run):
    """By function. What a stand-in calls is left out."""
    found, inside = collections.Counter(), []

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "return" and inside and inside[-1] is frame:
            inside.pop()
        elif event == "call" and not inside:
            if module.endswith(("stand_in", "hollow")):
                inside.append(frame)
            found[module, frame.f_code.co_name] += 1

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return found


def cost_of(gpu, run):
    for _ in range(3):
        run()
    calls = python_calls(run).total()
    gpu.starts.clear()
    with _Calls() as operators:
        run()
    started = len(gpu.starts)
    with waits(seen := Operators()) as waited:
        run()
    ours = [name for name in seen.names if hasattr(torch.ops.kernel_loader, name)]
    return Cost(
        len(seen.names) - len(ours) + started, operators.count + started, len(waited), calls
    )


def _inputs(rows, length, is_padded):
    ids = torch.ones(rows, length, dtype=torch.int64)
    lengths = torch.linspace(length, length // 4 if is_padded else length, rows)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths[:, None]).long()}


def inference(model, rows, length, is_padded=False):
    inputs = _inputs(rows, length, is_padded)
    return torch.no_grad()(lambda: model(**inputs))


def decoding(model):
    cache, inputs = transformers.DynamicCache(config=model.config), _inputs(1, 32, False)
    with torch.no_grad():
        model(**inputs, past_key_values=cache)
    return torch.no_grad()(lambda: model(inputs["input_ids"][:, :1], past_key_values=cache))


def training(model, rows, length):
    ids = _inputs(rows, length, False)["input_ids"]
    return lambda: model.train()(ids, labels=ids).loss.backward()


PASSES = {
    "Llama, a prompt": ("llama", lambda model: inference(model, 1, 32)),
    "Llama, a step on the caller's cache": ("llama", decoding),
    "Llama, training": ("llama", lambda model: training(model, 1, 32)),
    "GPT-2, a prompt": ("gpt2", lambda model: inference(model, 1, 32)),
    "BERT, 16 tokens": ("bert", lambda model: inference(model, 1, 16)),
    "BERT, a padded batch": ("bert", lambda model: inference(model, 2, 32, True)),
    "BERT, training": ("bert", lambda model: training(model, 2, 32)),
}


def made(name, is_patched):
    family, prepare = PASSES[name]
    auto = (
        transformers.AutoModelForCausalLM if family != "bert" else transformers.AutoModelForMaskedLM
    )
    extra = (
        {"num_key_value_heads": 2} if family == "llama" else {"eos_token_id": 1, "bos_token_id": 1}
    )
    config = transformers.AutoConfig.for_model(family, **SIZES, **extra)
    model = auto.from_config(config, dtype=torch.bfloat16).eval()
    return prepare(patch(model, replay=False) if is_patched else model)


def hollow_gpu(monkeypatch):
    monkeypatch.setattr(kept, "CALLS_BEFORE_KEEPING", 1)
    monkeypatch.setattr(bias, "_GPUS", ("cpu",))
    return HollowGpu(monkeypatch)


def main():
    with pytest.MonkeyPatch.context() as patches, torch_cuda_stand_in.installed(patches):
        gpu = hollow_gpu(patches)
        print(f"{LAYERS} layers, stock / patched:", *Cost._fields)
        for name in PASSES:
            costs = [cost_of(gpu, made(name, is_patched)) for is_patched in (False, True)]
            print(f"{name:38}", *(f"{a:5} /{b:5}" for a, b in zip(*costs, strict=True)))


if __name__ == "__main__":
    main()
