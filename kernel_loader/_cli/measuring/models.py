"""One model as it is, patched and quantized. It is changed in place, so one copy must fit."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration
from kernel_loader._patching.describe import describe
from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader._patching.quantizing.recipes import checked_recipe
from kernel_loader.integrations.transformers import from_gguf
from kernel_loader.integrations.transformers.jobs import Jobs, is_gguf, jobs_for, stock_model

_WARM_UP_CALLS = 5  # after which a pass is replayed
_WARM_UP_SECONDS = 3.0


class _Column(NamedTuple):
    seconds: list[float]
    nbytes: int
    output: Tensor


@torch.no_grad()
def compare(name: str, dtype: str, format: str, device: torch.device, seconds: float) -> list[str]:
    checked_recipe(format)  # refuses a wrong one at once
    model = stock_model(name, dtype).to(device)
    jobs, stopwatch = jobs_for(model, name), Stopwatch(seconds, device, patience=5 * seconds)
    where = f"the CPU, threads: {torch.get_num_threads()}" if device.type == "cpu" else device
    title = f"{type(model).__name__} in {str(model.dtype).removeprefix('torch.')}, on {where}"
    changes: dict[str, Callable[[Any], Any]] = {"stock": lambda model: model, "patch": patch}
    if is_gguf(name):
        changes["from_gguf"] = lambda _: from_gguf(name).to(device)
    else:
        changes[f"quantize {format}"] = lambda model: quantize(model, format)
    found: dict[str, _Column] = {}
    with tqdm(total=len(changes) * (len(jobs.timed) + 1), leave=False, unit="step") as bar:
        for heading, change in changes.items():
            bar.set_description(heading)
            model = change(model)
            output = jobs.compared(model).float().cpu()  # which builds most kernels
            bar.update()
            times = []
            for job in jobs.timed.values():
                times.append(_timed(functools.partial(job, model), stopwatch))
                bar.update()
            found[heading] = _Column(times, _bytes_of(model), output)
    table = columns([["", *found], *_rows(jobs, [*found.values()])])
    return [title, "", *table, "", describe(model)]


def _timed(call: Callable[[], Any], stopwatch: Stopwatch) -> float:
    call()
    end = time.perf_counter() + _WARM_UP_SECONDS
    for _ in range(_WARM_UP_CALLS):
        if time.perf_counter() < end:
            call()
    return stopwatch.by_turns({0: call})[0].median


def _bytes_of(model: torch.nn.Module) -> int:
    storages = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _rows(jobs: Jobs, found: list[_Column]) -> Iterator[list[str]]:
    stock, *ours = found
    for i, job in enumerate(jobs.timed):
        before = stock.seconds[i]
        after = (f"{duration(each.seconds[i])} ({before / each.seconds[i]:.1f}x)" for each in ours)
        yield [job, duration(before), *after]
    yield ["weights", *(f"{each.nbytes / 1e6:,.0f} MB" for each in found)]
    if jobs.predicts_tokens:
        same = (each.output.argmax(-1) == stock.output.argmax(-1) for each in ours)
        yield ["same top token", "", *(f"{each.float().mean():.1%}" for each in same)]
    else:
        errors = ((each.output - stock.output).norm() / stock.output.norm() for each in ours)
        yield ["output differs by", "", *(f"{each:.2%}" for each in errors)]
