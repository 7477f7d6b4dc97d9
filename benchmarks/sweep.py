"""Time an op beside torch's on seeded random shapes, to find any that we lose.

A shape passes at 0.95 of torch's speed, or within 10 us of it for attention and 2 us for linear.
One that fails is timed once more, for longer, and that second result stands. The exit status is 1
if any still fails.
"""

import argparse
import dataclasses
import functools
import itertools
import random
import statistics
import sys
from typing import Any

import torch
from sweep_shapes import KINDS, Shape

from kernel_loader import KernelLoader
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.agreement import disagreement, observe
from kernel_loader._cli.measuring.measure import document
from kernel_loader._cli.measuring.table import heading
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration

LEAST_SPEEDUP = 0.95
SHOWN = 10


def draw_shapes(op: str, count: int, seed: int) -> list[Shape]:
    drawn = map(KINDS[op].drawn, itertools.repeat(random.Random(seed)))
    return list(itertools.islice(filter(None, drawn), count))


def compare(shape: Shape, kernel: Any, stopwatch: Stopwatch) -> dict[str, Any]:
    (args, options, rival), cpu = shape.calls(), torch.device("cpu")
    ours = functools.partial(kernel, *args, **options)
    outcomes = observe(ours, {}, cpu), observe(lambda: shape.as_ours(rival()), {}, cpu)
    if problem := disagreement(*outcomes, shape.dtype):
        raise SystemExit(f"{shape}: we and {shape.RIVAL} disagree: {problem}")
    seconds, theirs = (t.best for t in stopwatch.by_turns({0: ours, 1: rival}).values())
    speedup = theirs / seconds
    return shape._asdict() | {
        "row": str(shape),
        "served_by": kernel.select(*args, **options),
        "seconds": seconds,
        seconds_key(type(shape)): theirs,
        "speedup": speedup,
        "passed": speedup >= LEAST_SPEEDUP or seconds - theirs <= shape.MOST_SECONDS_BEHIND,
    }


def seconds_key(kind: type[Shape]) -> str:
    return f"{kind.RIVAL.lower().removeprefix('f.')}_seconds"


def print_summary(kind: type[Shape], results: list[dict[str, Any]]) -> None:
    failed = sum(not result["passed"] for result in results)
    worst = sorted(results, key=lambda result: (result["passed"], result["speedup"]))
    lines = [[kind.TITLE, "ours", kind.RIVAL, "speedup", ""]]
    for result in worst[: max(failed, SHOWN)]:
        times = map(duration, (result["seconds"], result[seconds_key(kind)]))
        mark = "" if result["passed"] else "FAILED"
        lines.append([result["row"], *times, f"{result['speedup']:.2f}x", mark])
    print("\nthe worst shapes", *columns(lines), "", sep="\n")
    for key in ("dtype", "served_by"):
        for value in sorted({result[key] for result in results}):
            speedups = [result["speedup"] for result in results if result[key] == value]
            mean = statistics.geometric_mean(speedups)
            print(f"{value}: {len(speedups)} shapes, geometric mean {mean:.2f}x")
    print(f"{len(results) - failed} of {len(results)} shapes pass")


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--op", choices=KINDS, default="flash_attention")
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    _options.add_timing(parser, seconds=0.06)
    _options.add_json(parser)
    args = parser.parse_args()
    if args.shapes < 1:
        parser.error("--shapes must be at least 1")
    _options.apply_threads(args)
    kernel, quick = KernelLoader().load(args.op), Stopwatch(args.seconds, patience=0.4)
    longer = dataclasses.replace(quick, seconds=5 * args.seconds, patience=2.0)
    results = []
    for number, shape in enumerate(draw_shapes(args.op, args.shapes, args.seed), 1):
        _options.progress(f"[{number}/{args.shapes}] {shape}", fleeting=True)
        result = compare(shape, kernel, quick)
        results.append(result if result["passed"] else compare(shape, kernel, longer))
    _options.progress("")
    found = document([], quick)
    if args.json:
        _options.print_json(found | {"seed": args.seed, "rows": results})
    else:
        print(heading(found))
        print_summary(KINDS[args.op], results)
    return int(not all(result["passed"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
