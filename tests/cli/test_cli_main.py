import pytest

from kernel_loader._cli import report
from tests.support.outside_attention import failing


def test_help_lists_every_command_without_importing_torch(python):
    done = python("-X", "importtime", "-m", "kernel_loader", "--help")
    assert done.status == 0
    assert {"report", "build", "verify", "bench", "tune", "cache"} <= set(done.out.split())
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.err.splitlines()}


def test_report_is_the_default(cli):
    assert cli().out == cli("report").out
    assert cli("--json").json == cli("report", "--json").json


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench flash_atention", "did you mean flash_attention"),
        ("verify flash_atention", "did you mean flash_attention"),
        ("tune flash_atention", "did you mean flash_attention"),
        ("tune flash_attention_cpu", "is an extension"),
        ("tune flash_attention --forget", "takes no op"),
        ("bench --group sideways", "choose from forward"),
        ("bench --row nothing", "no row passes"),
        ("bench --device nowhere", "--device nowhere cannot be used"),
        ("verify --device meta", "--device meta cannot be used"),
        ("bench --cpu-time --threads 2", "one CPU thread"),
    ],
)
def test_an_error_is_one_line(cli, line, message):
    done = cli(*line.split())
    assert (done.status, done.out) == (1, "")
    assert message in done.err
    assert len(done.err.splitlines()) == 1


@pytest.mark.parametrize(
    "line",
    [
        "polish",
        "bench --threads 0",
        "bench --seconds nan",
        "tune --seconds -1",
        "verify --dtype int8",
    ],
)
def test_a_bad_option_is_a_usage_error(cli, line):
    done = cli(*line.split())
    assert done.status == 2
    assert line.split()[-1] in done.err


def test_a_bad_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_STRICT", "maybe")
    done = cli("verify")
    assert done.status == 1
    assert "KERNEL_LOADER_STRICT is 'maybe'" in done.err


def test_an_unforeseen_error_shows_its_traceback_on_request(cli, monkeypatch):
    monkeypatch.setattr(report, "run", failing(KeyError("lost")))
    assert "KeyError: 'lost' (see --traceback)" in cli().err
    with pytest.raises(KeyError):
        cli("report", "--traceback")


def test_an_interrupt_is_quiet(cli, monkeypatch):
    monkeypatch.setattr(report, "run", failing(KeyboardInterrupt()))
    assert cli() == (130, "", "")
