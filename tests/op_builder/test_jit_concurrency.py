"""Builders that race, die, stop or fork."""

import os
import signal

import pytest

from tests.support.build_project import finish

BROKEN_LOCK = """
import errno, filelock
def refuse(*args, **kwargs): raise OSError(errno.ENOLCK, "No locks available")
filelock.FileLock.acquire = refuse
"""
LOCK_THAT_LOCKS_NOTHING = "import fcntl; fcntl.flock = lambda *args: None\n"
IMPATIENT = """
from kernel_loader.op_builder import lock
lock.ANNOUNCE_AFTER, lock.LONGEST_SILENCE = 0, {silence}
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_builder_does_not_hold_up_the_next(project, how):
    compiler = project.gated_compiler()
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    victim = project.start(interruptible + "answer()", CXX=compiler)
    project.wait_for_gate()
    victim.send_signal(how)
    victim.wait()

    out, err = project.run(CXX=compiler)

    assert out == "1"
    assert "lock" not in err.replace(str(project.root), "")


def test_a_stopped_builder_is_waited_for_and_then_passed(project):
    compiler = project.gated_compiler()
    holder = project.start(CXX=compiler)
    project.wait_for_gate()
    holder.send_signal(signal.SIGSTOP)

    out, err = project.run(IMPATIENT.format(silence=1.5) + "print(answer())", CXX=compiler)

    assert out == "1"
    assert "making no progress" in err
    holder.send_signal(signal.SIGCONT)
    project.open_gate()
    assert finish(holder)[0] == "1"


def test_a_long_wait_is_announced_and_the_result_shared(project):
    compiler = project.gated_compiler()
    project.start(CXX=compiler)
    project.wait_for_gate()
    waiter = project.start(IMPATIENT.format(silence=300) + "print(answer())", CXX=compiler)

    assert "waiting for another process to build tiny_cpu" in waiter.stderr.readline()
    project.open_gate()
    assert finish(waiter)[0] == "1"
    assert project.compilations() == 1


def test_eight_processes_build_once(project):
    compiler = project.compiler()
    code = IMPATIENT.format(silence=300) + "print(answer())"
    racers = [project.start(code, CXX=compiler) for _ in range(8)]

    assert [finish(racer)[0] for racer in racers] == ["1"] * 8
    assert project.compilations() == 1


def test_eight_threads_build_once(project):
    code = """
from concurrent.futures import ThreadPoolExecutor
print(list(ThreadPoolExecutor(8).map(lambda _: answer(), range(8))))
"""
    out, err = project.run(code, CXX=project.compiler())

    assert out == str([1] * 8)
    assert project.compilations() == len(err.splitlines()) == 1


@pytest.mark.parametrize(
    ("fault", "count"), [(BROKEN_LOCK, 2), (LOCK_THAT_LOCKS_NOTHING, 8)], ids=["fails", "is-local"]
)
def test_processes_are_right_when_the_lock_does_not_work(project, fault, count):
    racers = [project.start(fault + "print(answer())") for _ in range(count)]

    assert [finish(racer)[0] for racer in racers] == ["1"] * count
    assert project.run() == ("1", "")


def test_racers_with_different_flags_each_get_their_own_code(project):
    racers = [project.start(CXXFLAGS=f"-DEXTRA={extra}") for extra in (10, 20, 30, 40)]

    assert [finish(racer)[0] for racer in racers] == ["11", "21", "31", "41"]


def test_every_racer_sees_the_compile_error(project):
    project.set_value("no_such_name")
    racers = [project.start() for _ in range(3)]

    for racer in racers:
        assert "no_such_name" in finish(racer, status=1)[1]


def test_a_child_forked_in_mid_build_does_not_hang(project):
    code = """
import threading, time
builder = threading.Thread(target=answer)
builder.start()
while not os.path.exists("inside"): time.sleep(0.02)
if (child := os.fork()) == 0:
    open("gate", "w").close()
    os._exit(40 + answer())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
builder.join()
"""
    assert project.run(code, CXX=project.gated_compiler())[0] == "41"


def test_forked_data_loader_workers_build_and_load(project):
    code = """
from torch.utils.data import DataLoader
loader = DataLoader(
    range(4), num_workers=2, collate_fn=lambda _: answer(), multiprocessing_context="fork"
)
print(list(loader), answer(), list(loader))
"""
    assert project.run(code)[0] == "[1, 1, 1, 1] 1 [1, 1, 1, 1]"


def test_a_header_edited_in_mid_build_is_not_cached_under_the_old_key(project):
    compiler = project.gated_compiler()
    builder = project.start(CXX=compiler)
    project.wait_for_gate()
    project.set_value(2)
    project.open_gate()
    assert finish(builder)[0] == "2"

    project.set_value(1)
    assert project.run(CXX=compiler)[0] == "1"


def test_a_killed_builders_folder_is_swept_once_it_is_old(project):
    old, recent = (project.cache / "builds-v1" / f"kernel-loader-build-{c * 8}" for c in "ab")
    for folder in (old, recent):
        folder.mkdir(parents=True)
    os.utime(old, (1e9, 1e9))

    project.run()

    assert recent.exists()
    assert not old.exists()
