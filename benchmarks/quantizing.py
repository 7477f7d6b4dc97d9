"""What `quantize` costs in quality, time and memory, and SmolLM2 beside llama.cpp's Q4_K_M.

The text is the English that comes with Python. As in `llama-perplexity`, it is cut into chunks, and
the second half of each is scored. To see what a change costs, run `gpt2` on both commits.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from kernel_loader import quantize
from kernel_loader._dispatch.text import columns
from kernel_loader.integrations.transformers import from_gguf

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
CHUNK = 512
TEXT = " ".join(" ".join(dict.fromkeys(topics.values())).split())[:200_000]
Rows = list[list[str]]


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def weight_bytes(model: Any) -> int:
    packed = (layer._packed for layer in model.modules() if hasattr(layer, "_packed"))
    return sum({each.data_ptr(): each.nbytes for each in (*model.parameters(), *packed)}.values())


def qualities(name: str, models: dict[str, Any], chunks: int) -> Rows:
    """The first model is the truth."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    sums = torch.zeros(len(models), 2, dtype=torch.float64)
    for chunk in torch.tensor(ids[: chunks * CHUNK]).view(chunks, CHUNK):
        outputs = (model(chunk[None, :-1], logits_to_keep=255) for model in models.values())
        scores = [output.logits[0].log_softmax(-1) for output in outputs]
        for total, each in zip(sums, scores, strict=True):
            total[0] += torch.nn.functional.nll_loss(each, chunk[-255:])
            total[1] += (scores[0].exp() * (scores[0] - each)).sum(-1).mean()
    return [[name, "bytes", "perplexity", "KL"]] + [
        [label, f"{weight_bytes(model):,}", f"{math.exp(loss):.3f}", f"{divergence:.4f}"]
        for (label, model), (loss, divergence) in zip(models.items(), sums / chunks, strict=True)
    ]


def smol(args: argparse.Namespace) -> Rows:
    models = {"float32": load(SMOL)} | {name: quantize(load(SMOL), name) for name in args.formats}
    if args.gguf:
        models["llama.cpp's file, on our kernels"] = from_gguf(args.gguf)
    rows = qualities(SMOL, models, args.chunks)
    if args.gguf and args.perplexity:
        with tempfile.NamedTemporaryFile("w") as file:
            print(TEXT, file=file, flush=True)
            words = [args.perplexity, "-m", args.gguf, "-f", file.name, "-c", CHUNK, "-b", CHUNK]
            words += ["--chunks", args.chunks, "-t", torch.get_num_threads(), "--no-escape"]
            done = subprocess.run([*map(str, words)], capture_output=True, text=True, check=True)
        (found,) = re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)
        rows.append(["llama.cpp's file, on llama.cpp", "", found, ""])
    return rows


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gpt2(args: argparse.Namespace) -> Rows:
    ours, unpacked = quantize(load(GPT2)), quantize(load(GPT2)).dequantize()
    models = {"float32": load(GPT2), "q8_0": ours, "q8_0's weights in floats": unpacked}
    rows = qualities(GPT2, models, args.chunks)
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(
        TEXT[:4000], return_tensors="pt"
    ).input_ids
    for label, given, new in (("prompt", 256, 1), ("decoding", 1, 64)):
        settings = dict(min_new_tokens=new, max_new_tokens=new, do_sample=False, pad_token_id=0)
        best = min(seconds(lambda: ours.generate(ids[:, :given], **settings)) for _ in range(7))  # noqa: B023
        rows.append([f"q8_0, {label}: tokens/s", "", "", f"{max(given, new) / best:.1f}"])
    return rows


def speed(args: argparse.Namespace) -> Rows:
    """On a Llama's layers in bfloat16."""
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=args.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    rows, values = [["", "seconds for a billion weights"]], 0.02 * torch.randn(256, 8192)
    tiny = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    quantize(transformers.LlamaForCausalLM(tiny))  # builds the kernels, and imports the rest
    for format in ("q8_0", "q4_k_m"):
        with torch.device("meta"):
            model: Any = transformers.LlamaForCausalLM(config)
        model.bfloat16().to_empty(device="cpu")
        for weight in model.parameters():
            flat = weight.view(-1)
            for part in flat.split(values.numel()):
                part[:] = values.view(-1)[: len(part)] if weight.dim() == 2 else 1
        del weight, flat, part
        count = model.num_parameters()
        rows.append([format, f"{seconds(lambda: quantize(model, format)) / count * 1e9:.1f}"])  # noqa: B023
    return rows


_PEAK = """if True:
    import re, sys, torch, transformers, kernel_loader.integrations.transformers as ours
    def status(key):
        return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    name, config = sys.argv[1], {"quant_method": "kernel_loader", "format": "q4_k_m"}
    tiny = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1, vocab_size=64)
    ours.quantize(transformers.AutoModelForCausalLM.from_config(tiny), "q4_k_m")  # the imports
    load, before = transformers.AutoModelForCausalLM.from_pretrained, status("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    if sys.argv[2] == "while loading":
        model = load(name, quantization_config=config)
    else:
        model = ours.quantize(load(name), "q4_k_m")
    print(status("VmHWM") - before, model.get_memory_footprint())
"""


def memory(args: argparse.Namespace) -> Rows:
    """Needs Linux."""
    rows = [["q4_k_m", "peak MB", "model MB"]]
    for way in ("while loading", "after loading"):
        words = [sys.executable, "-c", _PEAK, args.model, way]
        sizes = subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()
        rows.append([way, *(f"{int(size) / 1e6:.0f}" for size in sizes[-2:])])
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (smol, gpt2, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--formats", nargs="+", default=["q4_k_m"], help="for SmolLM2")
    parser.add_argument("--gguf", type=Path, help="SmolLM2 as llama-quantize wrote it in Q4_K_M")
    parser.add_argument("--perplexity", type=Path, help="the program llama-perplexity")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK} tokens")
    parser.add_argument("--layers", type=int, default=14, help="14 make a billion weights")
    parser.add_argument("--model", default=SMOL, help="whose peak memory is measured")
    args = parser.parse_args()
    print(f"threads: {torch.get_num_threads()}")
    with torch.no_grad():
        for name in args.only:
            print(*columns(parts[name](args)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
