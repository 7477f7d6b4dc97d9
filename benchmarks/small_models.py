"""Small models, where Python weighs most: patched and quantized, over stock float32.

It downloads SmolLM2 and MiniLM. With onnxruntime installed, MiniLM meets its int8 export too.
"""

import argparse
import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub
import torch
import transformers
from patched_models import MINILM, SMOLLM, load, tokens

from kernel_loader._cli import _options
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration
from kernel_loader.integrations.transformers import patch, quantize

Calls = dict[str, Callable[[], Any]]  # the first is the baseline
Contests = Iterator[tuple[str, Calls]]

PAUSE = 0.2  # for the last runtime's threads to stop spinning
NEW_TOKENS = 16


def variants(stock: Any) -> dict[str, Any]:
    return {
        "stock": stock,
        "patch": patch(copy.deepcopy(stock)),
        "q8_0": quantize(copy.deepcopy(stock)),
    }


def smollm() -> Contests:
    models = variants(load(SMOLLM, transformers.AutoModelForCausalLM))
    half = copy.deepcopy(models["stock"]).bfloat16()
    models |= {"stock bfloat16": half, "patch bfloat16": patch(copy.deepcopy(half))}
    ids, lengths = (
        tokens(SMOLLM, 1, 1),
        {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
    )
    given = dict(lengths, attention_mask=torch.ones_like(ids), do_sample=False)
    calls: Calls = {n: functools.partial(m.generate, ids, **given) for n, m in models.items()}
    yield f"SmolLM2, {NEW_TOKENS} new tokens", calls


def minilm() -> Contests:
    models = variants(load(MINILM))
    for rows, length in ((1, 12), (16, 160)):
        ids = tokens(MINILM, rows, length)
        given = dict(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=ids * 0)
        calls: Calls = {name: functools.partial(model, **given) for name, model in models.items()}
        exact, rounded = (calls[name]()[0].mean(1) for name in ("stock", "q8_0"))
        if importlib.util.find_spec("onnxruntime"):
            calls["onnxruntime int8"] = onnx_int8(given)
        cosine = torch.cosine_similarity(exact, rounded).min()
        yield f"MiniLM {rows} x {length}; q8_0's least cosine {cosine:.4f}", calls


def onnx_int8(given: dict[str, torch.Tensor]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path, options)
    return functools.partial(session.run, None, {name: x.numpy() for name, x in given.items()})


def moe() -> Contests:
    """One layer of Qwen3-30B-A3B's shape, with a quarter of its experts and random weights."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_experts=32, vocab_size=64)
    stock = transformers.AutoModel.from_config(config).eval()
    models = {"stock": stock, "patch": patch(copy.deepcopy(stock))}
    for length in (1, 256):
        x = torch.randn(1, length, config.hidden_size)
        calls: Calls = {n: functools.partial(m, inputs_embeds=x) for n, m in models.items()}
        yield f"a Qwen3-MoE layer, {length} tokens", calls


PARTS = {"smollm": smollm, "minilm": minilm, "moe": moe}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    _options.add_timing(parser, seconds=8.0)
    args = parser.parse_args()
    _options.apply_threads(args)
    transformers.logging.disable_progress_bar()
    for title, calls in (contest for part in args.only for contest in PARTS[part]()):
        for call in calls.values():
            call()
        stopwatch = Stopwatch(args.seconds, pause=PAUSE * ("onnxruntime int8" in calls))
        times = {name: timing.best for name, timing in stopwatch.by_turns(calls).items()}
        rows = [[name, duration(t), f"{times['stock'] / t:.2f}x"] for name, t in times.items()]
        print(f"\n{title}", *columns(rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
