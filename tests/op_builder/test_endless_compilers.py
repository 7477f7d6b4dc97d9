"""A compiler that never ends: the time limit, and that nothing is left running."""

import contextlib
import os
import signal

import pytest
import torch

from kernel_loader import KernelLoader, _CudaExtension
from kernel_loader.op_builder.toolchain import Compiler
from tests.support.build_project import PATIENCE, finish, wait_for

LIMIT = "KERNEL_LOADER_BUILD_TIMEOUT"
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
NO_NINJA = "from kernel_loader.op_builder import compiler; compiler.find_ninja = lambda: None\n"
PREBUILD = """
from kernel_loader.op_builder.aot import prebuild
prebuild([(Tiny()._specs()[0], "prebuilt")])
"""
FORK_MEANWHILE = """
import threading
threading.Thread(target=answer, daemon=True).start()
open("go").read()
if os.fork() == 0:
    print("forked", flush=True)
open("go_on").read()
"""


class Endless:
    """A script that ignores polite signals. It and its child hold a pipe open while they live."""

    def __init__(self, project):
        pipe = project.root / "alive"
        os.mkfifo(pipe)
        self.reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self.lines = f"trap '' TERM INT HUP; exec 3>'{pipe}'; sleep {2 * PATIENCE} & echo >&3; wait"
        self.path = project.compiler(self.lines)

    def _next(self):
        """A newline for each start, nothing once nobody holds the pipe, and else None."""
        with contextlib.suppress(BlockingIOError):
            return os.read(self.reader, 1)

    def wait_until_started(self):
        wait_for(self._next)

    def assert_gone(self):
        wait_for(lambda: self._next() == b"")


@pytest.fixture
def endless(project):
    made = Endless(project)
    yield made
    os.close(made.reader)


@pytest.mark.parametrize("code", ["answer()", NO_NINJA + "answer()", PREBUILD])
def test_the_limit_ends_the_build(project, endless, code):
    builder = project.start(code, CXX=endless.path, **{LIMIT: 1})

    error = finish(builder, status=1)[1]

    assert "timed out after 1 seconds" in error
    assert f"raise {LIMIT}" in error
    endless.assert_gone()


def test_the_reference_then_serves_with_one_warning(project, endless, monkeypatch):
    monkeypatch.setenv("CXX", str(endless.path))
    monkeypatch.setenv(LIMIT, "1")
    with pytest.warns(Warning, match="grad_norm_cpu is broken.*timed out") as warned:
        norms = [KernelLoader().load("grad_norm")(torch.ones(9)) for _ in range(2)]

    assert (norms, len(warned)) == ([3, 3], 1)
    endless.assert_gone()


@pytest.mark.parametrize(
    ("how", "code"),
    [
        (signal.SIGKILL, "answer()"),
        (signal.SIGTERM, "answer()"),
        (signal.SIGINT, "answer()"),
        (signal.SIGKILL, NO_NINJA + "answer()"),
        (signal.SIGINT, PREBUILD),
    ],
)
def test_compilers_end_with_their_builder(project, endless, how, code):
    builder = project.start(INTERRUPTIBLE + code, CXX=endless.path)
    endless.wait_until_started()

    builder.send_signal(how)

    endless.assert_gone()
    assert builder.wait(PATIENCE) == -how


def test_a_forked_worker_does_not_keep_them_alive(project, endless):
    for name in ("go", "go_on"):
        os.mkfifo(project.root / name)
    builder = project.start(FORK_MEANWHILE, CXX=endless.path)
    endless.wait_until_started()
    (project.root / "go").write_text("")
    assert builder.stdout.readline() == "forked\n"

    builder.kill()
    builder.wait()

    try:
        endless.assert_gone()
    finally:
        (project.root / "go_on").write_text("")


def test_a_default_socket_timeout_does_not_end_a_build(project):
    assert project.run("import socket; socket.setdefaulttimeout(5); print(answer())")[0] == "1"


def test_the_limit_covers_waiting_for_another_builder(project, endless):
    project.start(CXX=endless.path)
    endless.wait_until_started()

    assert "waiting for another process" in project.fail(CXX=endless.path, **{LIMIT: 0.1})
    assert project.compilations() == 1


def test_the_limit_covers_the_probe_after_a_failure(project, endless):
    compiler = project.compiler(f'case "$*" in *probe.cpp) {endless.lines};; *) exit 1;; esac')

    assert "timed out" in project.fail(CXX=compiler, **{LIMIT: 2})
    endless.assert_gone()


def test_the_limit_covers_asking_for_the_version(endless, monkeypatch):
    monkeypatch.setenv(LIMIT, "1")

    assert Compiler((str(endless.path),)).version() is None
    endless.assert_gone()


@pytest.mark.parametrize("run", ["--version", "--dryrun", "kernel.cu"])
def test_the_limit_covers_each_run_of_nvcc(project, endless, extension_of, monkeypatch, run):
    (project.root / "bin").mkdir()
    project.compiler(f'case "$*" in *{run}*) {endless.lines};; esac; exit', name="bin/nvcc")
    for name, value in {"CUDA_HOME": project.root, "FORCE_CUDA": 1, LIMIT: 1}.items():
        monkeypatch.setenv(name, str(value))

    with pytest.raises(RuntimeError, match=r"timed out after 1 seconds, waiting for .*nvcc"):
        extension_of(_CudaExtension, "", "kernel.cu").build_jit()
    endless.assert_gone()
