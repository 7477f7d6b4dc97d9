"""Running a compiler so that it, and all that it starts, ends when we stop waiting or die.

A killed process cannot clean up. So a shell beside the compiler reads a lifeline, whose other end
only this process holds, and kills its own process group when that closes.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

SHELL = "/bin/sh"
Run = Callable[[Sequence[str]], tuple[int, str]]  # a command's exit status and all its output

# Descriptor 9 is the lifeline. The group is never the caller's: `guarded` starts a session.
_RUN_WATCHED = """\
{ read -r _; kill -s KILL 0; } >/dev/null 2>&1 <&9 &
"$@"
status=$?
{ kill -s KILL $!; wait $!; } 2>/dev/null
exit $status
"""

_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


if hasattr(os, "register_at_fork"):  # or a forked worker would keep our compilers alive
    os.register_at_fork(after_in_child=_drop_lifelines)


@contextlib.contextmanager
def guarded(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a command, with Popen's options and no input. Leaving the block ends it."""
    if sys.platform == "win32":
        from kernel_loader.op_builder.windows import in_job

        with in_job(command, **options) as process:
            yield process
        return
    ours, theirs = socket.socketpair()
    _lifelines.add(ours)
    lifeline = theirs.fileno()
    os.set_blocking(lifeline, True)  # it is not, under socket.setdefaulttimeout
    shell = [SHELL, "-c", f"exec 9<&0 </dev/null\n{_RUN_WATCHED}", "sh", *command]
    with (
        ours,
        theirs,
        subprocess.Popen(shell, stdin=lifeline, start_new_session=True, **options) as process,
    ):
        try:
            yield process
        finally:
            ours.shutdown(socket.SHUT_WR)
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # it has just ended
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def guarded_script(command: Sequence[str]) -> str:
    """For a command that a guarded one starts in a process group of its own, as ninja does."""
    return f"set -- {shlex.join(command)}\n{_RUN_WATCHED}"
