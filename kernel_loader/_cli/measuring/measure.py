"""Measuring one row, and the JSON document that holds the results."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kernel_loader._cli.measuring.agreement import Outcome, disagreement, observe
from kernel_loader._cli.measuring.rows import Row
from kernel_loader._cli.measuring.timing import Stopwatch, Thunk, Timing
from kernel_loader._cli.measuring.yardsticks import Yardstick, yardsticks
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.system import describe_system
from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
    GpuBenchmark,
)
from kernel_loader.extensions.core.refusal import NoKernelError

FORMAT = 1
Result = dict[str, Any]

_OURS = ("ours", "")
_FIGURES = ("seconds", "median_seconds", "gflops", "peak_gflops", "peak_share")
_FIGURES_OF_MEMORY = ("read_gb_per_second", "read_share", "floor_ratio", "copy_ratio")


def measure(row: Row, stopwatch: Stopwatch) -> Result:
    """Check that each rival agrees with the loaded kernel, then time all that do."""
    benchmark = row.benchmark
    result: Result = {
        "name": row.loaded,
        "op": row.op,
        "group": benchmark.group,
        "row": benchmark.case.name,
        "dtype": row.dtype,
        "backward": benchmark.backward,
        "served_by": None,
        **dict.fromkeys((*_FIGURES, *_FIGURES_OF_MEMORY)),
        **{part: {} for part in ("rivals", "variants", "skipped", "mismatches")},
    }
    try:
        _compare(row, stopwatch, result)
    except torch.OutOfMemoryError:
        result["skipped"][benchmark.case.name] = "it does not fit the device's memory"
    return result


def _compare(row: Row, stopwatch: Stopwatch, result: Result) -> None:
    benchmark, device = row.benchmark, torch.device(stopwatch.device)
    with torch.set_grad_enabled(benchmark.backward):
        kernel, arguments = KernelLoader().load(row.loaded), _arguments(row, benchmark.case, device)
        try:
            result["served_by"] = kernel.select(**arguments)
        except NoKernelError as error:
            for name, reasons in error.reasons.items():
                result["skipped"][name] = "; ".join(reasons)
            return
        prepare = functools.partial(functools.partial, kernel)
        calls = {_OURS: _prepared(prepare, arguments, benchmark)}
        ours = observe(calls[_OURS], arguments, device)
        calls |= _agreeing_rivals(row, arguments, ours, device, result)
        del ours
        for label, case in benchmark.variants.items():
            other = _arguments(row, case, device)
            calls["variants", label] = timed_call(functools.partial(kernel, **other), other)
            calls["variants", label]()
        sticks = yardsticks(benchmark, row.dtype, device)
        calls |= {("yardstick", name): stick.call for name, stick in sticks.items()}
        _record(result, row, stopwatch.by_turns(calls), sticks)


def _prepared(prepare: Callable[..., Thunk], arguments: Arguments, benchmark: Benchmark) -> Thunk:
    if not (isinstance(benchmark, GpuBenchmark) and benchmark.growing):
        return timed_call(prepare(**arguments), arguments)
    dims = benchmark.growing
    longest = min(arguments[name].shape[dim] for name, dim in dims.items())
    lengths = itertools.cycle(range(longest // 8, longest))

    def with_a_new_length() -> object:
        length = next(lengths)
        cut = {name: arguments[name].narrow(dim, 0, length) for name, dim in dims.items()}
        return prepare(**arguments | cut)()

    return with_a_new_length


def timed_call(forward: Callable[[], Any], arguments: Arguments) -> Thunk:
    """`forward`, followed by backward if any argument wants a gradient."""
    leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    if not leaves or not torch.is_grad_enabled():
        return forward
    seeds: list[torch.Tensor] = []

    def both_ways() -> object:
        outputs = [out for out in tensors_in(forward()) if out.requires_grad]
        if not seeds:
            seeds.extend(Draw(0, out.dtype, out.device)(*out.shape) for out in outputs)
        return outputs, torch.autograd.grad(outputs, leaves, seeds)

    return both_ways


def document(results: Sequence[Result], stopwatch: Stopwatch) -> dict[str, Any]:
    def table(result: Result) -> dict[str, str]:
        return {key: result[key] for key in ("name", "op", "group", "dtype")}

    means = [
        key | {"speedups": mean_speedups(rows)} for key, rows in itertools.groupby(results, table)
    ]
    return {
        "format": FORMAT,
        **describe_system(),
        "device": str(stopwatch.device),
        "clock": stopwatch.clock,
        "rows": list(results),
        "geometric_means": means,
    }


def mean_speedups(results: Iterable[Result]) -> dict[str, float]:
    """By rival, over the rows on which it ran."""
    speedups: dict[str, list[float]] = {}
    for result in results:
        for name, rival in result["rivals"].items():
            speedups.setdefault(name, []).append(rival["speedup"])
    return {name: statistics.geometric_mean(found) for name, found in speedups.items()}


def _arguments(row: Row, case: Case, device: torch.device) -> Arguments:
    return with_grad(case.arguments(row.dtype, device), case.grad if row.benchmark.backward else ())


def _agreeing_rivals(
    row: Row, arguments: Arguments, ours: Outcome, device: torch.device, result: Result
) -> dict[tuple[str, str], Thunk]:
    calls = {}
    for name, prepare in row.benchmark.rivals.items():
        given = _arguments(row, row.benchmark.case, device) if ours.written else arguments
        try:
            call = _prepared(prepare, given, row.benchmark)
            theirs = observe(call, given, device)
        except Exception as error:  # a rival may lack this dtype, device or a compiler
            cause = str(error).strip().partition("\n")[0]
            result["skipped"][name] = f"{type(error).__name__}: {cause}"
            continue
        if problem := disagreement(ours, theirs, row.dtype, row.benchmark.tolerance):
            result["mismatches"][name] = problem
        else:
            calls["rivals", name] = call
    return calls


def _record(
    result: Result, row: Row, timings: dict[tuple[str, str], Timing], sticks: dict[str, Yardstick]
) -> None:
    seconds, benchmark = timings[_OURS].best, row.benchmark
    for (part, name), timing in timings.items():
        times = {"seconds": timing.best, "median_seconds": timing.median}
        if part == "ours":
            result.update(times)
        elif part == "rivals":
            result[part][name] = times | {"speedup": timing.best / seconds}
        elif part == "variants":
            result[part][name] = times | {"time_ratio": seconds / timing.best}
    rates = {n: stick.amount / timings["yardstick", n].best / 1e9 for n, stick in sticks.items()}
    if benchmark.flops:
        result["gflops"] = benchmark.flops / seconds / 1e9
    if "peak" in rates:
        result.update(peak_gflops=rates["peak"], peak_share=result["gflops"] / rates["peak"])
    if "read" in rates:
        rate = (benchmark.elements_read or 0) * getattr(torch, row.dtype).itemsize / seconds / 1e9
        result.update(read_gb_per_second=rates["read"], read_share=rate / rates["read"])
    if "peak" in rates and "read" in rates:
        result["floor_ratio"] = 1 / max(result["peak_share"], result["read_share"])
    if "copy" in rates:
        result["copy_ratio"] = seconds / timings["yardstick", "copy"].best
