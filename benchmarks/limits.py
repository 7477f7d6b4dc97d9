"""Measure flash_attention at its edges: threads, memory, length and loading.

The memory figures need Linux.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import kernel_loader
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.agreement import tensors_in
from kernel_loader._cli.measuring.measure import document, timed_call
from kernel_loader._cli.measuring.table import heading
from kernel_loader._cli.measuring.timing import Stopwatch, Thunk
from kernel_loader.extensions.core.checking.case import Draw

Figures = Iterator[tuple[str, float, str]]  # what was measured, its value and its unit

EXTENSION = "flash_attention_cpu"
SHORT, LONG, LONGEST = 1024, 10240, 32768
TIMED_LOAD = f"""
import time, torch
start = time.perf_counter()
from kernel_loader import KernelLoader
kernel = KernelLoader().load("flash_attention")
print(time.perf_counter() - start)
assert kernel.select(*[torch.ones(1, 1, 1, 8)] * 3) == "{EXTENSION}"
"""


def inputs(queries: int, keys: int, heads: int, kv_heads: int, dim: int = 64) -> dict[str, Any]:
    draw = Draw(0, torch.float32)
    k, v = (draw(1, keys, kv_heads, dim) for _ in "kv")
    return {"q": draw(1, queries, heads, dim), "k": k, "v": v}


def attention(arguments: dict[str, Any], backward: bool = False, **options: Any) -> Thunk:
    kernel = kernel_loader.KernelLoader().load("flash_attention")
    for tensor in arguments.values():
        tensor.requires_grad_(backward)
    if (name := kernel.select(**arguments, **options)) != EXTENSION:
        raise SystemExit(f"{name} would serve in place of {EXTENSION}; see kernel-loader report")
    return timed_call(functools.partial(kernel, *arguments.values(), **options), arguments)


def best_times(stopwatch: Stopwatch, *calls: Thunk) -> list[float]:
    for call in calls:
        call()
    return [timing.best for timing in stopwatch.by_turns(dict(enumerate(calls))).values()]


def threads(stopwatch: Stopwatch) -> Figures:
    def on(count: int, call: Thunk) -> None:
        torch.set_num_threads(count)
        call()

    calls = {
        "12 heads, 1,024 tokens": attention(inputs(1024, 1024, 12, 12)),
        "one head, 4,096 tokens": attention(inputs(4096, 4096, 1, 1)),
        "one head, 4,096 tokens, causal": attention(inputs(4096, 4096, 1, 1), causal=True),
        "one head, 4,096 tokens, with backward": attention(inputs(4096, 4096, 1, 1), True),
        "one KV head, decode of 32,768 keys": attention(inputs(1, LONGEST, 4, 1, 128)),
    }
    before = torch.get_num_threads()
    for label, call in calls.items():
        one, two = best_times(stopwatch, *(functools.partial(on, n, call) for n in (1, 2)))
        yield f"2 threads over 1: {label}", one / two, "x"
    torch.set_num_threads(before)


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def peak_here(count: int, length: int, heads: int, options: dict[str, Any]) -> tuple[float, float]:
    torch.set_num_threads(count)
    attention(inputs(256, 256, heads, heads), **options)()  # loads code and starts the threads
    call = attention(inputs(length, length, heads, heads), **options)
    Path("/proc/self/clear_refs").write_text("5")  # makes the peak start again from here
    before = resident_bytes("VmRSS")
    results = tensors_in(call())
    peak = resident_bytes("VmHWM") - before
    kept = sum(tensor.nbytes for tensor in results)
    kept += results[0].nbytes if options.get("backward") else 0  # the output's own gradient
    return peak / 2**20, max(peak - kept, 0) / 2**20


def peak_memory(length: int, heads: int, **options: Any) -> tuple[float, float]:
    """MiB beyond the inputs; and beyond the output and gradients too. In a process of its own."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed memory cannot hide new use
    try:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            return pool.submit(peak_here, torch.get_num_threads(), length, heads, options).result()
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]


def memory(stopwatch: Stopwatch) -> Figures:
    label = "working memory, 32,768 tokens"
    yield f"{label}: 4 heads, causal", peak_memory(LONGEST, 4, causal=True)[1], "MiB"
    training = peak_memory(LONGEST, 1, backward=True, dropout_p=0.1)[1]
    yield f"{label}: one head, dropout, with backward", training, "MiB"


def length(stopwatch: Stopwatch) -> Figures:
    short, long = best_times(stopwatch, *(attention(inputs(n, n, 4, 4)) for n in (SHORT, LONG)))
    yield "10,240 tokens over 1,024: time, for 100 times the arithmetic", long / short, "x"
    small, large = (peak_memory(n, 4)[0] for n in (SHORT, LONG))
    yield "10,240 tokens over 1,024: memory, output included", large / small, "x"


def loading(stopwatch: Stopwatch) -> Figures:
    home = Path(kernel_loader.__file__).parents[1]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KERNEL_LOADER_CACHE": cache}
        if sys.dont_write_bytecode:  # an install has bytecode, so a checkout gets some too
            environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", TIMED_LOAD]
        times = [
            float(subprocess.check_output(command, env=environment, cwd=home)) for _ in range(6)
        ]
    yield "first load, with an empty cache", times[0], "s"
    yield (
        "later loads, once torch is imported (median of 5)",
        1e3 * statistics.median(times[1:]),
        "ms",
    )


PARTS: dict[str, Callable[[Stopwatch], Figures]] = {
    part.__name__: part for part in (threads, memory, length, loading)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--part", action="append", choices=PARTS, help="only this; may be repeated")
    _options.add_timing(parser, seconds=2.0)
    _options.add_json(parser)
    args = parser.parse_args()
    _options.apply_threads(args)
    stopwatch, rows = Stopwatch(args.seconds), []
    found = document([], stopwatch)
    if not args.json:
        print(heading(found), f"{EXTENSION}, float32\n", sep="\n")
    for part in args.part or PARTS:
        for label, value, unit in PARTS[part](stopwatch):
            rows.append({"part": part, "row": label, "value": value, "unit": unit})
            if not args.json:
                print(f"{label:66}{value:9.2f} {unit}", flush=True)
    if args.json:
        _options.print_json(found | {"rows": rows})


if __name__ == "__main__":
    main()
