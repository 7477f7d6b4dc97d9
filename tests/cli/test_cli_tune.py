"""`tune` from end to end. Extensions that are meant to lose sleep."""

import dataclasses
import os
import warnings

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader._dispatch.tuning import store
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION
from kernel_loader.extensions.ops.attention.samples import cases
from tests.support.outside_attention import attend, quadratic, register, slow

OURS = "flash_attention_cpu"
QKV = [torch.ones(1, 20, 2, 8)] * 3
COMMAND = ["tune", "flash_attention", "--device", "cpu", "--seconds", "0", "--threads", "1"]


@pytest.fixture
def tune(cli, monkeypatch, tmp_path):
    samples = [
        cases.attention_case("short", 1, 20, 30, (2, 2), 8),
        cases.attention_case("long", 1, 300, 300, (1, 1), 8),
    ]
    few = [dataclasses.replace(case, grad=()) for case in samples]
    monkeypatch.setitem(FLASH_ATTENTION._given_samples, "cases", few)
    monkeypatch.setitem(FLASH_ATTENTION._given_samples, "benchmarks", ())
    monkeypatch.setattr(store, "cache_folder", lambda: str(tmp_path))
    monkeypatch.setenv("KERNEL_LOADER_TUNING", "1")
    monkeypatch.setenv(
        "KERNEL_LOADER_DISABLE", "*_sdpa"
    )  # so that no outcome rests on a close race
    return lambda dtype="float32": cli(*COMMAND, "--dtype", dtype)


def selected(*qkv, **settings):
    return KernelLoader(**settings).load("flash_attention").select(*qkv or QKV)


def test_a_slow_extension_of_high_priority_loses_its_place(tune, cli, monkeypatch):
    name = register("slow", slow)
    assert selected() == name
    done = tune()
    assert done.status == 0
    assert f"cpu, float32, short: {OURS} wins" in done.out
    assert "2/2" in done.err
    assert selected() == OURS
    assert selected(*(x.half() for x in QKV)) == name  # not measured

    lines = KernelLoader().load("flash_attention").explain(*QKV).splitlines()
    assert sum("measured" in line and "on short" in line for line in lines) == 2
    assert f"{name}: measured" in cli("report").out
    assert selected(prefer=name) == selected(disable=[OURS, "*_sdpa"]) == name
    assert KernelLoader().load(name).select(*QKV) == name
    monkeypatch.setenv("KERNEL_LOADER_TUNING", "0")
    assert selected() == name


def test_later_runs_add_to_the_file_until_it_is_forgotten(tune, cli):
    name = register("slow", slow)
    for dtype in ("float32", "float16", "float32"):
        tune(dtype)
    assert len(store.find().tuning.measurements) == 4
    assert os.listdir(store.tuning_folder()) == [os.path.basename(store.own_path())]
    assert "deleted" in cli("tune", "--forget").out
    assert selected() == name
    assert "no times" in cli("tune", "--forget").out


def test_an_extension_that_fails_the_reference_check_is_not_admitted(tune, monkeypatch):
    def wrong_when_long(q, k, v):
        return v if q.shape[1] == 300 else attend(q, k, v)

    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    name = register("wrong", wrong_when_long)
    assert selected() == name
    tune()
    assert selected() == OURS
    assert "rejected by tune: long" in KernelLoader().load("flash_attention").explain(*QKV)


def test_a_quadratic_extension_never_overtakes_on_long_calls(tune, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*_sdpa *_cpu")
    linear, fast = register("slow", slow), register("quadratic", quadratic, priority=90)
    tune()
    assert selected() == fast
    assert selected(*[torch.ones(1, 1, 1, 8).expand(1, 100_000, 1, 8)] * 3) == linear


def test_compiled_calls_follow_a_verdict_that_holds_at_every_size(tune):
    register("slow", slow)  # torch.compile could not trace its sleep
    tune()
    kernel = KernelLoader().load("flash_attention")
    compiled = torch.compile(lambda *qkv: kernel(*qkv), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*QKV), KernelLoader().load(OURS)(*QKV))


def test_a_file_that_cannot_be_read_is_set_aside_whole(tune, tmp_path):
    register("slow", slow)
    (tmp_path / "tuning").mkdir()
    with open(store.own_path(), "w") as file:
        file.write('{"format": 2}')
    tune()
    assert [old.read_text() for old in tmp_path.glob("tuning/*.old")] == ['{"format": 2}']
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert selected() == OURS


def test_an_unusable_folder_is_an_error_before_anything_is_timed(tune, tmp_path):
    (tmp_path / "tuning").write_text("")
    done = tune()
    assert done.status == 1
    assert len(done.err.splitlines()) == 1
    assert "KERNEL_LOADER_CACHE" in done.err


def test_an_extension_that_accepts_no_sample_is_named(tune):
    name = register("picky", head_dims=(64,))
    assert f"{name} served no sample call" in tune().err


def test_with_one_extension_there_is_nothing_to_store(tune):
    assert "nothing was measured" in tune().out
    assert store.find().path is None


@pytest.mark.parametrize("action", ["clear", "prune"])
def test_the_cache_command_keeps_the_times(cli, monkeypatch, tmp_path, action):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(tmp_path))
    store.save([], [])
    assert cli("cache", action).status == 0
    assert store.find().path == store.own_path()


SLOW_PLUGIN = """
import time, torch, kernel_loader

def rms_norm(x, **options):
    time.sleep(0.05)
    return kernel_loader.KernelLoader().load("rms_norm_reference")(x, **options)

class Slow(kernel_loader.Extension):
    name, priority = "rms_norm_slow", 100
    def load(self):
        return rms_norm

EXTENSIONS = [Slow]
"""
SELECT = """
import torch, kernel_loader
print(kernel_loader.KernelLoader().load("rms_norm").select(torch.ones(3, 8)))
"""


@pytest.mark.slow
def test_another_process_follows_the_times_until_the_plugin_changes(python, plugin, tmp_path):
    variables = {"KERNEL_LOADER_CACHE": str(tmp_path / "cache"), "KERNEL_LOADER_TUNING": "1"}
    plugin("sleepy", SLOW_PLUGIN)
    assert (
        python("-m", "kernel_loader", "tune", "rms_norm", "--dtype", "float32", **variables).status
        == 0
    )
    assert python("-c", SELECT, **variables) == (0, "rms_norm_cpu\n", "")
    plugin("sleepy", SLOW_PLUGIN, version="2.0")
    later = python("-c", SELECT, **variables)
    assert later.out == "rms_norm_slow\n"
    assert "measured with sleepy 1.0, not 2.0" in later.err
