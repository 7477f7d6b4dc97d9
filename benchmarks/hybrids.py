"""Hybrid models of random weights: the share of a quantized prompt that is outside our kernels.

With --training, also a training step of one patched recurrent layer beside the stock one.
"""

import argparse
import collections
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from llama_cpp import PROMPT, float_model, seconds_to_generate

from kernel_loader import patch, quantize
from kernel_loader._dispatch.text import columns
from kernel_loader.extensions.runtime import native

SIZES = ("qwen3.5", "granite4")
SECONDS: collections.defaultdict[str, float] = collections.defaultdict(float)  # by first fields


def time_kernels() -> None:
    """Of those that are loaded from now on."""
    stock = native._as_function

    def as_function(name: str, entry: Callable[..., Any], fields: Any, optional: Any) -> Any:
        def timed(packed: bytes) -> Any:
            start = time.perf_counter()
            error = entry(packed)
            SECONDS[f"{name}({', '.join([*fields][:4])})"] += time.perf_counter() - start
            return error

        function: Any = stock(name, entry, fields, optional)
        function.__closure__[function.__code__.co_freevars.index("_entry")].cell_contents = timed
        return function

    native._as_function = as_function


def prompt_rows(size: str, layers: int | None, turns: int) -> list[list[str]]:
    model, runs = quantize(float_model(size, torch.float32, layers), "q8_0"), []
    for _ in range(turns + 1):
        SECONDS.clear()
        runs.append((seconds_to_generate(model, (1, PROMPT), 1), dict(SECONDS)))
    total, parts = min(runs, key=lambda run: run[0])
    parts = {f"{size}: outside our kernels": total - sum(parts.values())} | parts
    return [[name, f"{1e3 * x:.1f} ms", f"{x / total:.1%}"] for name, x in parts.items()]


def training_cost(layer: Any, x: torch.Tensor, turns: int) -> tuple[float, int]:
    """Seconds, and the bytes that are saved for backward, weights aside."""
    weights, saved, times = {w.data_ptr() for w in layer.parameters()}, {}, []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for _ in range(turns):
        saved.clear()
        start = time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = layer(x)
        out.sum().backward()
        times.append(time.perf_counter() - start)
    return min(times), sum(nbytes for start, nbytes in saved.items() if start not in weights)


def training_rows(size: str, turns: int) -> list[list[str]]:
    block = float_model(size, torch.float32, 1).model.layers[0]
    stock = (block.mamba if size == "granite4" else block.linear_attn).train()
    x = torch.randn(1, PROMPT, stock.hidden_size, requires_grad=True)
    layers = {"stock": stock, "patched": patch(copy.deepcopy(stock))}
    costs = {name: training_cost(layer, x, turns) for name, layer in layers.items()}
    return [
        [f"{size}: training a layer, {name}", f"{1e3 * seconds:.0f} ms", f"{nbytes / 1e6:.0f} MB"]
        for name, (seconds, nbytes) in costs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--training", action="store_true")
    args = parser.parse_args()
    time_kernels()
    rows = [row for size in args.only for row in prompt_rows(size, args.layers, args.turns)]
    for size in args.only if args.training else ():
        rows += training_rows(size, args.turns)
    print(f"threads: {torch.get_num_threads()}", *columns(rows), sep="\n")


if __name__ == "__main__":
    main()
