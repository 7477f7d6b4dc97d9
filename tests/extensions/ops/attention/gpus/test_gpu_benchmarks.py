"""The rows of `bench --device cuda`, shrunk, on stand-ins for the kernels and the clock."""

import dataclasses
import time
import types

import pytest
import torch

from kernel_loader._cli import main
from kernel_loader._cli.measuring import yardsticks
from kernel_loader._cli.measuring.measure import measure
from kernel_loader._cli.measuring.rows import Row, benchmarked_ops, select_rows
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader.extensions.core.checking.case import Case, GpuBenchmark
from kernel_loader.extensions.ops.attention.samples import gpu_rivals
from kernel_loader.extensions.ops.attention.samples.cases import (
    as_packed,
    attention_case,
    lengths_info,
)
from tests.extensions.ops.attention.gpus.pretend import TORCH_CUDA

SHAPE = (2, 128, 128, (4, 2), 16)


def measured(case, rivals, loaded=TORCH_CUDA, **fields):
    row = Row(loaded, "flash_attention", GpuBenchmark(case, rivals, **fields), "bfloat16")
    return measure(row, Stopwatch(0))


def test_only_a_gpu_is_offered_its_rows(capsys):
    assert not any(isinstance(r.benchmark, GpuBenchmark) for r in select_rows(benchmarked_ops()))
    assert main(["bench", "--list", "--device", "cuda"]) == 0
    listed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert {group for _, group in listed} == {"gpu", "gpu-backward", "gpu-host"}
    assert {"flash_attention", "rms_norm"} <= {name for name, _ in listed}


@pytest.mark.parametrize(
    ("names", "case"),
    [
        ("cudnn flash", attention_case("causal", *SHAPE, causal=True)),
        ("flash", attention_case("window", *SHAPE, causal=True, window=(9, 0))),
    ],
    ids=str,
)
def test_torchs_kernels_agree_as_rivals(torch_kernels, names, case):
    result = measured(case, {n: getattr(gpu_rivals, n) for n in names.split()}, backward=True)
    assert list(result["rivals"]) == names.split(), result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"window": (9, 0)},
        {"softcap": 0.5},
        {"sinks": lambda draw: draw(4) + 3},
        {"seq_len_info_q": lengths_info(100, 28), "edit": as_packed},
    ],
    ids=lambda options: next(iter(options)),
)
def test_flex_attention_agrees_as_a_rival(monkeypatch, options):
    compile = torch.compile

    def uncompiled(function, **named):  # torch's own use of it stays
        return function if named == {"dynamic": False} else compile(function, **named)

    monkeypatch.setattr(torch, "compile", uncompiled)
    case = attention_case("flex", 1, *SHAPE[1:], causal=True, **options)
    result = measured(case, {"flex": gpu_rivals.flex}, "flash_attention_cpu")
    assert list(result["rivals"]) == ["flex"], result


def test_a_growing_row_has_a_new_length_on_each_call(torch_kernels):
    lengths = []

    def rival(q, k, v):
        lengths.append(k.shape[1])
        return gpu_rivals.flash(q, k, v)

    case = attention_case("growing", 1, 1, 64, (2, 2), 8)
    assert measured(case, {"flash": rival}, growing={"k": 1, "v": 1})["rivals"]
    assert lengths[:4] == [8, 9, 10, 11]


def test_a_row_that_does_not_fit_is_skipped():
    def make(draw):
        raise torch.OutOfMemoryError

    result = measured(Case("huge", make), {}, "flash_attention")
    assert result["seconds"] is None and "memory" in result["skipped"]["huge"]


def test_a_gpu_is_timed_by_events(monkeypatch):
    @dataclasses.dataclass
    class Event:
        enable_timing: bool

        def record(self, stream):
            self.at = len(launched)

        def synchronize(self):
            time.sleep(0.001)

        def elapsed_time(self, end):
            return 7.0 * (end.at - self.at)

    launched = []
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    timing = Stopwatch(0, "cuda").by_turns({"row": lambda: launched.append(1)})["row"]
    assert timing == (0.007, 0.007)


def test_a_gpus_limits_move_what_they_count(monkeypatch):
    monkeypatch.setattr(yardsticks, "_GPU_SIDE", 8)
    row = GpuBenchmark(attention_case("row", *SHAPE), flops=1, elements_read=100)
    found = yardsticks._gpu_limits(row, torch.bfloat16, torch.device("cpu"))
    assert (found["peak"].call().shape, found["peak"].amount) == ((8, 8), 1024)
    assert found["read"].call() * 4 == found["read"].amount == 200
