"""Whole models with attn_implementation="kernel_loader" beside "sdpa", by turns in one process.

Downloads six small models. Each figure is the best of at least three turns. If one pass of a long
prefill would exceed --pass-seconds, only some of its identical layers run, and the row says so.
"""

import argparse
import functools
import json
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader.integrations.transformers import register

SMOL = ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
GPT2 = ("AutoModelForCausalLM", "distilbert/distilgpt2")
MINILM = ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
WHISPER = ("AutoModel", "openai/whisper-tiny")
VIT = ("AutoModelForImageClassification", "google/vit-base-patch16-224")
T5 = ("AutoModel", "google-t5/t5-small")


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def whisper_encoder(model):
    features = torch.randn(1, 80, 3000, dtype=model.dtype)
    return lambda: model.encoder(features).last_hidden_state


def prefill(length, model):
    ids = tokens(1, length)
    return lambda: model(ids, logits_to_keep=1).logits


def decode(length, model):
    """The cache repeats a short prompt's: values do not change the time, and prefill is slow."""
    ids, cache = tokens(1, 1), transformers.DynamicCache(config=model.config)
    prompt = transformers.DynamicCache(config=model.config)
    model(tokens(1, 16), past_key_values=prompt, logits_to_keep=1)
    for index, layer in enumerate(prompt.layers):
        cache.update(*(x.repeat(1, 1, length // 16, 1) for x in (layer.keys, layer.values)), index)

    def step():
        logits = model(ids, past_key_values=cache).logits
        cache.crop(-1)
        return logits

    return step


def padded_batch(batch, length, model):
    ids = tokens(batch, length)
    real = torch.arange(length) < torch.linspace(length, length // 4, batch)[:, None]
    return lambda: model(ids, attention_mask=real).last_hidden_state


def image(model):
    pixels = torch.randn(1, 3, 224, 224, dtype=model.dtype)
    return lambda: model(pixels).logits


def translation(length, model):
    source, target = tokens(2, length).split(1)
    return lambda: model(source, decoder_input_ids=target).last_hidden_state


class Workload(NamedTuple):
    name: str
    model: tuple[str, str]
    prepare: Callable
    dtypes: tuple[str, ...] = ("float32",)
    shortened: bool = False  # whether it may run on fewer layers


BOTH, bind = ("float32", "bfloat16"), functools.partial
WORKLOADS = [
    Workload("whisper-tiny encoder", WHISPER, whisper_encoder, BOTH),
    Workload("SmolLM2 prefill 2048", SMOL, bind(prefill, 2048), BOTH, shortened=True),
    Workload("SmolLM2 decode at 2048", SMOL, bind(decode, 2048), BOTH),
    Workload("SmolLM2 prefill 16", SMOL, bind(prefill, 16)),
    Workload("SmolLM2 decode at 16", SMOL, bind(decode, 16)),
    Workload("distilgpt2 prefill 16", GPT2, bind(prefill, 16)),
    Workload("distilgpt2 decode at 512", GPT2, bind(decode, 512)),
    Workload("MiniLM 8 x 256, padded", MINILM, bind(padded_batch, 8, 256)),
    Workload("MiniLM 1 x 12", MINILM, bind(padded_batch, 1, 12)),
    Workload("ViT-base, one image", VIT, image),
    Workload("t5-small 256 to 256", T5, bind(translation, 256)),
    Workload("t5-small 12 to 12", T5, bind(translation, 12)),
]


@functools.lru_cache(maxsize=1)
def load(kind, name, dtype):
    return getattr(transformers, kind).from_pretrained(name, dtype=getattr(torch, dtype))


class Turn:
    """One implementation's run. Both use one model, so that they read the same memory."""

    def __init__(self, model, run, implementation):
        self.parts = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
        self.run, self.implementation = run, implementation

    def rewind(self):
        for part in self.parts:
            part.set_attn_implementation(self.implementation)

    def __call__(self):
        return self.run()


def affordable_layers(layers, turn, seconds):
    """Takes layers out of the list, until one pass lasts no longer than this."""
    everything = list(layers)
    del layers[1:]
    turn.rewind()
    start = time.perf_counter()
    turn()
    layers.extend(everything[1 : max(1, int(seconds / (time.perf_counter() - start)))])
    return f"{len(layers)} of {len(everything)} layers" if len(layers) < len(everything) else None


@torch.no_grad()
def measure(workload, dtype, arguments):
    torch.manual_seed(0)
    model = load(*workload.model, dtype)
    run = workload.prepare(model)
    turns = {name: Turn(model, run, name) for name in ("sdpa", "kernel_loader")}
    note = None
    if workload.shortened:
        load.cache_clear()
        note = affordable_layers(model.model.layers, turns["sdpa"], arguments.pass_seconds)
    theirs, ours = (turn.rewind() or turn().float() for turn in turns.values())
    timings = Stopwatch(arguments.seconds).by_turns(turns)
    return {
        "workload": workload.name,
        "dtype": dtype,
        "sdpa_ms": timings["sdpa"].best * 1e3,
        "kernel_loader_ms": timings["kernel_loader"].best * 1e3,
        "ratio": timings["sdpa"].best / timings["kernel_loader"].best,
        "median_ratio": timings["sdpa"].median / timings["kernel_loader"].median,
        "difference": float((ours - theirs).norm() / theirs.norm()),
        "note": note,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="*", help="words that a row's name or dtype must have")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend on a quick row")
    parser.add_argument("--pass-seconds", type=float, default=4.0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    chosen = [
        (workload, dtype)
        for workload in WORKLOADS
        for dtype in workload.dtypes
        if all(word.lower() in f"{workload.name} {dtype}".lower() for word in arguments.filter)
    ]
    if not chosen:
        parser.error(f"no row matches; they are {'; '.join(w.name for w in WORKLOADS)}")
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # older ones need it
    register()

    rows = (measure(workload, dtype, arguments) for workload, dtype in chosen)
    if arguments.json:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        print(json.dumps({"threads": arguments.threads, **versions, "rows": list(rows)}, indent=2))
        return
    print(f"{'workload':26}{'dtype':9}{'sdpa ms':>9}{'ours ms':>9}{'ratio':>7}{'difference':>12}")
    line = (
        "{workload:26}{dtype:9}{sdpa_ms:9.1f}{kernel_loader_ms:9.1f}{ratio:7.2f}{difference:12.1e}"
    )
    for row in rows:
        print(f"{line.format(**row)}  {row['note'] or ''}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
