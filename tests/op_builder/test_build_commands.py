"""`kernel-loader build` and `kernel-loader cache`, and the loader over a failing build."""

import os
import warnings

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, _CppExtension, _CudaExtension
from kernel_loader._cli import main
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder.isa import architecture_isas


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        found = main(words)
        out, err = capsys.readouterr()
        assert found == status, out + err
        return out + err

    return run


@pytest.fixture
def tiny(registry, extension_of):
    return KernelLoader.register_extension(extension_of(CpuExtension, name="tiny_cpu"))


def test_build_fills_the_cache_even_where_loading_may_not_compile(tiny, command, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_JIT", "0")

    assert "tiny_cpu  built" in command("build", "TINY_*")
    assert "tiny_cpu  already cached" in command("build", "tiny_cpu")
    assert os.environ["KERNEL_LOADER_JIT"] == "0"
    assert tiny.build_jit().answer() == 1


def test_build_can_serve_every_cpu_of_a_cluster(project, tiny, command):
    assert ", ".join(architecture_isas()) in command("build", "tiny_cpu", "--all-isas")
    assert len(project.libraries()) == len(architecture_isas())


def test_build_goes_on_after_a_failure_and_then_fails(tiny, extension_of, command):
    KernelLoader.register_extension(extension_of(_CppExtension, "#error no", "a.cpp", "tiny_bad"))
    out = command("build", "tiny_*", status=1)

    assert "tiny_bad  FAILED" in out
    assert "#error no" in out
    assert "tiny_cpu  built" in out


def test_absent_hardware_fails_a_build_only_by_name(registry, extension_of, command):
    KernelLoader.register_extension(extension_of(_CudaExtension, is_available=False))

    assert "skipped" in command("build", "tiny_*")
    assert "FAILED" in command("build", "tiny_own", status=1)


def test_build_fails_if_it_could_keep_nothing(project, tiny, command, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(project.source))

    assert "is not a folder" in command("build", "tiny_cpu", status=1)


def test_build_checks_every_name_first(project, tiny, command):
    assert "rms_norm" in command("build", "tiny_cpu", "rms_nrom", status=1)
    assert not project.cache.exists()


def test_showing_an_absent_cache_makes_nothing(project, command):
    for action in ("show", "prune", "clear"):
        assert "0 builds" in command("cache", action)
    assert not project.cache.exists()


def test_prune_keeps_what_is_current_and_what_it_cannot_judge(project, tiny, extension_of, command):
    stranger = extension_of(_CppExtension, name="stranger")
    stranger.build_jit()
    tiny.build_jit()
    project.set_value(2)
    tiny.build_jit()
    assert command("cache").count("outdated") == 1

    assert "removed 1 build," in command("cache", "prune")
    assert tiny._build_state() == "cached"
    assert "removed 0 builds" in command("cache", "prune", "--days", "1")
    assert "removed 2 builds" in command("cache", "prune", "--days", "0")
    assert "--days" in command("cache", "clear", "--days", "1", status=1)


def test_prune_removes_a_damaged_build(project, command):
    project.run()
    os.truncate(project.libraries()[0], 10)

    assert "no library" in command("cache")
    assert "removed 1 build," in command("cache", "prune")


def test_clear_touches_only_what_the_builder_wrote(project, command):
    project.run()
    entry = project.libraries()[0].parent
    elsewhere = project.root / "elsewhere"
    mine = [
        *(folder / "notes.txt" for folder in (project.cache, entry.parent, entry)),
        project.cache / "tuning" / f"{'a' * 20}.json",
        project.cache / "mine" / "mine.so",
        elsewhere / "lock",
    ]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (entry.parent / f"link-any-{'a' * 20}").symlink_to(elsewhere)

    assert "tune --forget" in command("cache", "clear")
    assert all(file.exists() for file in mine)
    assert [file.name for file in entry.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("action", "compilations"), [("prune", 1), ("clear", 2)])
def test_a_running_build_survives(project, command, action, compilations):
    builder = project.start(CXX=project.gated_compiler())
    project.wait_for_gate()
    command("cache", action)
    project.open_gate()

    assert builder.communicate()[0] == "1\n"
    assert project.compilations() == compilations


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "no C++ compiler"), ("echo 'error: out of cheese'; exit 1", "out of cheese")],
)
def test_the_next_backend_serves_with_one_warning(project, registry, monkeypatch, script, cause):
    monkeypatch.setenv("CXX", str(project.compiler(script) if script else project.root / "none"))
    x = torch.tensor([[3.0, 3.0]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            rms_norm = KernelLoader().load("rms_norm")
            torch.testing.assert_close(rms_norm(x), torch.ones(1, 2))

    assert rms_norm.select(x) == "rms_norm_reference"
    assert [cause in str(warning.message) for warning in caught] == [True]
    with pytest.raises(NoKernelError, match=cause.replace("+", r"\+")):
        KernelLoader().load("rms_norm_cpu")
