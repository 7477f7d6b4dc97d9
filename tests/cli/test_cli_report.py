import json
import re
import sys

import pytest

from kernel_loader import Extension, KernelLoader
from kernel_loader.extensions import all_extensions
from kernel_loader.op_builder import toolchain
from tests.support.outside_attention import failing, register

PROMISED = {"name", "op", "priority", "support_aot", "support_jit", "available", "reason", "build"}


def entries(facts):
    return {entry["name"]: entry for entry in facts["extensions"]}


def winner(facts, op="flash_attention"):
    return next(entry["winner"] for entry in facts["ops"] if entry["name"] == op)


def test_json_describes_every_extension_and_nothing_else(cli):
    KernelLoader().load("flash_attention_cpu")
    facts = cli("report", "--json").json
    assert facts == KernelLoader().report(as_dict=True)
    assert (facts["format"], facts["problems"]) == (1, [])
    assert entries(facts).keys() == {kind().name for kind in all_extensions()}
    for entry in facts["extensions"]:
        assert entry.keys() >= PROMISED
        assert entry["available"] == (entry["reason"] is None)
    assert entries(facts)["flash_attention_cpu"]["build"] in ("cached", "aot")
    assert entries(facts)["flash_attention_reference"]["build"] is None


def test_text_fits_80_columns_and_marks_the_winner(cli):
    name = register("mine")
    text = cli().out
    assert text == KernelLoader().report() + "\n"
    assert re.search(rf"^\* {name} +100  available$", text, re.M)
    long = [line for line in text.splitlines() if len(line) > 80 and "/" not in line]
    assert all(line.startswith("  no hardware here for ") for line in long)


def test_text_leads_with_the_winner_and_gathers_absent_hardware(cli):
    register("absent", priority=200, is_available=lambda self: False)
    register("unsuited", priority=150, assert_compatible=lambda self: 1 / 0)
    lines = cli().out.partition("\nflash_attention\n")[2].partition("\nfused_linear\n")[0]
    first, second, *_, last = lines.splitlines()
    assert first.startswith("* flash_attention_") and "flash_attention_unsuited" in second
    assert last.startswith("  no hardware here for flash_attention_absent, ")


def test_colour_is_only_for_a_terminal(cli, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    plain = cli().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = cli().out
    assert coloured != plain == re.sub(r"\033\[\d+m", "", coloured)
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli().out == plain


def test_it_follows_the_loader_s_settings(registry):
    loader = KernelLoader(prefer=["*_reference", "*_sdpa", "typo"], disable="*_reference")
    facts = loader.report(as_dict=True)
    assert winner(facts) == "flash_attention_sdpa"
    assert entries(facts)["flash_attention_reference"]["disabled"]
    assert ["'typo'" in problem for problem in facts["problems"]] == [True]


def test_it_lists_a_subclass_s_own_extensions_and_those_without_an_op(registry):
    class Own(Extension):
        name = "own"

    class OwnLoader(KernelLoader):
        REGISTRY = [Own]  # noqa: RUF012

    KernelLoader.register_extension(Extension(name="lonely"))
    facts = OwnLoader().report(as_dict=True)
    assert (winner(facts, "OwnLoader"), winner(facts, "lonely")) == ("own", "lonely")


def test_it_takes_the_names_of_ops_and_extensions(cli):
    facts = cli("report", "rms_norm", "linear_cpu", "--json").json
    assert [op["name"] for op in facts["ops"]] == ["linear", "rms_norm"]
    assert {entry["op"] for entry in facts["extensions"]} == {"linear", "rms_norm"}
    assert "flash_attention" not in cli("report", "rms_norm").out
    assert "did you mean rms_norm" in cli("report", "rms_nrom").err


@pytest.mark.parametrize("op", [None, "rms_nrom"])
def test_a_misspelt_name_is_a_problem_and_a_warning(registry, op):
    KernelLoader.register_extension(type("Mine", (Extension,), {"name": "rms_nrom_mine", "op": op}))
    (problem,) = KernelLoader().report(as_dict=True)["problems"]
    assert "rms_nrom_mine is no backend of rms_norm," in problem
    with pytest.warns(UserWarning, match="if 'rms_nrom' is a misspelling"):
        KernelLoader().load("rms_norm")


def test_it_builds_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(tmp_path / "cache"))
    register("unloaded", load=failing(AssertionError("loaded")))
    facts = cli("--json").json
    assert entries(facts)["flash_attention_cpu"]["build"] == "jit"
    assert (facts["problems"], list(tmp_path.iterdir())) == ([], [])


def test_without_a_compiler_it_gives_the_reason_and_the_mend(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    entry = entries(cli("--json").json)["flash_attention_cpu"]
    assert not entry["available"]
    assert "no C++ compiler" in entry["reason"]
    assert f"fix: {entry['fix']}" in cli().out


@pytest.mark.parametrize(
    "variable",
    [*(f"KERNEL_LOADER_{name}" for name in ("ISA", "JIT", "STRICT", "TUNING")), "MAX_JOBS", "CXX"],
)
def test_a_bad_variable_is_shown_and_stops_nothing(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, "'odd")
    facts = cli("--json").json
    assert any(problem.startswith(variable) for problem in facts["problems"])
    assert entries(facts)["flash_attention_sdpa"]["available"]
    assert "flash_attention_cpu" in entries(facts)
    assert cli().status == 0


@pytest.mark.parametrize("error", [OSError("no driver"), SystemExit("no driver")])
def test_a_probe_that_raises_stops_nothing(cli, monkeypatch, error):
    name = register("rude", is_hardware_available=failing(error))
    monkeypatch.setattr(toolchain, "find_ninja", failing(error))
    facts = cli("--json").json
    assert "no driver" in entries(facts)[name]["reason"]
    assert winner(facts) != name
    assert (
        f"{name}: the hardware check failed: {type(error).__name__}: no driver" in facts["problems"]
    )
    assert facts["compilers"] is None
    assert "reading compilers failed" in cli().out


def test_a_broken_or_noisy_plugin_is_one_line(python, plugin):
    plugin("noisy", "print('hello')\nraise ImportError('first\\nsecond')")
    done = python("-m", "kernel_loader", "report", "--json")
    assert done.json["problems"] == ["plugin noisy failed to load: ImportError: first second"]
    assert winner(done.json) is not None


def test_it_tells_of_a_torch_that_does_not_import(python, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    done = python("-m", "kernel_loader", "--json")
    assert done.status == 0
    assert "libtorch is missing" in json.dumps(done.json["problems"])
