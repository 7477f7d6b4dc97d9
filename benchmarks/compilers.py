"""Time the CPU kernels that ziglang builds beside those of the system's compiler, by turns."""

import argparse
import functools
import statistics
from unittest import mock

import torch

from kernel_loader._cli.measuring.rows import select_rows
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.op_builder import toolchain
from kernel_loader.op_builder.target import host

OPS = ("flash_attention", "paged_attention", "linear", "quantized_linear", "rms_norm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS)
    parser.add_argument("--rows", type=int, default=8, help="about this many of each op")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row")
    parser.add_argument("--skip", action="append", default=[], help="rows whose name has this")
    args = parser.parse_args()
    compilers = {"system": toolchain.find_system_cxx(), "zig": toolchain.find_zig(host())}
    if not all(compilers.values()):
        parser.error("it needs both a C++ compiler and ziglang")
    torch.set_num_threads(1)
    stopwatch = Stopwatch(args.seconds, cpu_time=True)
    for op in args.ops:
        extension = next(found for found in REGISTRY.extensions(op) if found.name == f"{op}_cpu")
        kernels, speeds = {}, []
        for name, compiler in compilers.items():
            with mock.patch.object(toolchain, "find_cxx", return_value=compiler):
                kernels[name] = extension.load()
        rows = [row for row in select_rows([op]) if not row.benchmark.backward]
        rows = [row for row in rows if not any(part in str(row) for part in args.skip)]
        for row in rows[:: max(len(rows) // args.rows, 1)]:
            arguments = row.benchmark.case.make(Draw(0, getattr(torch, row.dtype)))
            calls = {name: functools.partial(run, **arguments) for name, run in kernels.items()}
            for call in calls.values():
                call()
            times = stopwatch.by_turns(calls)
            speeds.append(times["system"].best / times["zig"].best)
            print(f"{speeds[-1]:.2f}  {row}", flush=True)
        print(f"{statistics.geometric_mean(speeds):.2f}  {op}: zig's speed over the system's\n")


if __name__ == "__main__":
    main()
