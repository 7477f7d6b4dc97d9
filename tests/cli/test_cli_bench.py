import dataclasses
import functools
import math

import pytest
import torch

from kernel_loader._cli.measuring import rows
from kernel_loader._cli.measuring.agreement import disagreement, observe
from kernel_loader._cli.measuring.timing import Stopwatch, Timing
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.checking.case import Benchmark
from kernel_loader.extensions.ops.attention.samples.cases import attention_case
from kernel_loader.extensions.ops.attention.samples.rivals import sdpa
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.op_builder.isa import supported_isas
from tests.support.outside_attention import failing, register, wrongly_scaled

CPU = torch.device("cpu")


def row(name="small", rivals=None, options=(), **facts):
    case = attention_case(name, 2, 40, 40, (2, 2), 16, **dict(options))
    return Benchmark(
        dataclasses.replace(case, dtypes=["float32"]), rivals or {"sdpa": sdpa}, **facts
    )


@pytest.fixture
def bench(cli, monkeypatch):
    def run(benchmarks, *words):
        monkeypatch.setattr(rows, "benchmarks_of", lambda op, device: benchmarks)
        return cli("bench", "--seconds", "0", *words)

    return run


def test_json_holds_figures_that_follow_from_the_times(bench):
    sizes = {"flops": 1e6, "elements_read": 1e4, "elements_copied": 1e4}
    first = row(variants={"causal": row(options={"causal": True}).case}, **sizes)
    done = bench([first, row("other"), row("elsewhere", group="other")], "--json", "--threads", "1")
    found = done.json
    assert (done.status, found["format"], found["cpu"]["threads"]) == (0, 1, 1)
    assert found["cpu"]["isa"] in supported_isas()
    assert found["versions"]["torch"] == torch.__version__
    one, two = found["rows"]
    assert (one["row"], one["served_by"]) == ("small", "flash_attention_cpu")
    seconds, approx = one["seconds"], pytest.approx
    assert 0 < seconds <= one["median_seconds"]
    assert one["gflops"] == approx(1e-3 / seconds)
    assert one["peak_share"] == approx(one["gflops"] / one["peak_gflops"])
    assert one["read_share"] == approx(4e-5 / seconds / one["read_gb_per_second"])
    assert one["copy_ratio"] > 0
    rival, variant = one["rivals"]["sdpa"], one["variants"]["causal"]
    assert rival["speedup"] == approx(rival["seconds"] / seconds)
    assert variant["time_ratio"] == approx(seconds / variant["seconds"])
    assert two["gflops"] is two["read_share"] is two["copy_ratio"] is None
    mean = math.sqrt(rival["speedup"] * two["rivals"]["sdpa"]["speedup"])
    assert [table["speedups"] for table in found["geometric_means"]] == [{"sdpa": approx(mean)}]
    assert "[2/2] flash_attention forward float32: other" in done.err


def test_the_table_names_who_served_each_row(bench):
    text = bench([row(flops=1e6), row("other")], "--cpu-time").out
    for words in (
        "served by flash_attention_cpu",
        "GFLOP/s",
        "of peak",
        "geometric mean",
        "CPU time",
    ):
        assert words in text
    name = register("mine")
    lines = bench([row(), row("causal", options={"causal": True})]).out.splitlines()
    served = {line.split()[0]: line.split()[-1] for line in lines if line}
    assert (served["small"], served["causal"]) == (name, "flash_attention_cpu")


def test_a_rival_that_disagrees_is_not_timed_and_fails_the_run(bench):
    rivals = {"sdpa": sdpa, "wrong": lambda **given: functools.partial(wrongly_scaled, **given)}
    done = bench([row(rivals=rivals)], "--json")
    (result,) = done.json["rows"]
    assert (done.status, list(result["rivals"]), list(result["mismatches"])) == (
        1,
        ["sdpa"],
        ["wrong"],
    )
    assert "MISMATCH: wrong on small" in bench([row(rivals=rivals)]).out


def test_a_rival_that_cannot_run_is_skipped(bench):
    done = bench([row(rivals={"absent": failing(ImportError("not here")), "sdpa": sdpa})])
    assert done.status == 0
    assert "absent skipped: ImportError: not here" in done.out


def test_gradients_are_compared_too(bench):
    def doubled_gradient(q, k, v):
        return lambda: sdpa(q=2 * q - q.detach(), k=k, v=v)()

    rivals = {"sdpa": sdpa, "wrong": doubled_gradient}
    benchmarks = [row(rivals=rivals), row(rivals=rivals, backward=True)]
    assert [list(r["mismatches"]) for r in bench(benchmarks, "--json").json["rows"]] == [
        [],
        ["wrong"],
    ]


def test_random_results_are_compared_by_their_size(bench):
    rivals = {"sdpa": sdpa, "zeros": lambda v, **_: lambda: torch.zeros_like(v)}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        (result,) = bench([row(rivals=rivals, options={"dropout_p": 0.1})], "--json").json["rows"]
    assert (list(result["rivals"]), list(result["mismatches"])) == (["sdpa"], ["zeros"])


def test_an_extension_that_refuses_a_row_says_why(bench):
    done = bench([row(options={"causal": True})], register("mine"))
    assert done.status == 1
    assert "flash_attention_mine skipped: does not support causal" in done.out


def test_in_place_ops_are_compared_by_what_they_write(cli):
    done = cli(
        "bench",
        "kv_cache_write",
        "--row",
        "8 tokens",
        "--dtype",
        "float16",
        "--seconds",
        "0",
        "--json",
    )
    assert done.status == 0
    assert all(result["rivals"] for result in done.json["rows"])

    def outcome(step):
        x = torch.ones(9)
        return observe(lambda: [x.add_(step)][1:], {"x": [x]}, CPU)

    assert disagreement(outcome(1), outcome(1), "float32") is None
    assert "x[0] differs" in disagreement(outcome(1), outcome(2), "float32")
    assert "neither" in disagreement(outcome(1), outcome(0), "float32")


@pytest.mark.parametrize(
    ("values", "agrees"),
    [
        ([1, -math.inf], True),
        ([2, -math.inf], False),
        ([1, 0], False),
        ([math.nan, -math.inf], False),
    ],
)
def test_values_that_are_not_finite_must_match(values, agrees):
    ours, theirs = (
        observe(functools.partial(torch.tensor, x, dtype=torch.float32), {}, CPU)
        for x in ([1, -math.inf], values)
    )
    assert (disagreement(ours, theirs, "float32") is None) == agrees


def test_calls_take_turns():
    order = []
    first, second = (functools.partial(order.append, name) for name in "ab")
    second.rewind = functools.partial(order.append, "rewind")
    assert list(Stopwatch(0).by_turns({"a": first, "b": second})) == ["a", "b"]
    turns = [
        name for name, previous in zip(order, [None, *order], strict=False) if name != previous
    ]
    assert turns == ["a", "rewind", "b"] * 3


def test_the_default_is_attention_s_forward_group_and_all_is_every_op(cli):
    def listed(*words):
        return {
            tuple(line.split()[:2]) for line in cli("bench", "--list", *words).out.splitlines()[1:]
        }

    assert listed() == {("flash_attention", "forward")}
    assert (
        listed("flash_attention") > listed("--group", "decode") == {("flash_attention", "decode")}
    )
    assert {op for op, _ in listed("--all")} == set(rows.benchmarked_ops()) <= set(builtin_ops())


@pytest.mark.parametrize("isa", supported_isas())
def test_probes_count_their_work_on_every_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_ISA", isa)
    probes = Probes()._implementation()
    flops = probes.multiply_add(False)
    assert flops > 0
    assert probes.multiply_add(True) == (2 * flops if isa == "avx512_bf16" else 0)
    for elements in (0, 63, 64, 1_000_003):
        assert probes.read(torch.ones(elements)) == elements // 64 * 256
    with pytest.raises(ValueError, match="contiguous"):
        probes.read(torch.ones(1).expand(1 << 20))
    assert "probes" not in builtin_ops()


@pytest.mark.slow
@pytest.mark.parametrize("op", rows.benchmarked_ops())
def test_every_row_runs_and_its_rivals_agree(cli, op, monkeypatch):
    monkeypatch.setattr(Stopwatch, "by_turns", lambda _, calls: dict.fromkeys(calls, Timing(1, 1)))
    with torch.compiler.set_stance("force_eager"):  # compiling the rivals would take minutes
        done = cli("bench", op, "--dtype", "float32", "--json")
    assert [
        (r["row"], r["skipped"], r["mismatches"])
        for r in done.json["rows"]
        if r["skipped"] or r["mismatches"]
    ] == []
    assert done.status == 0
