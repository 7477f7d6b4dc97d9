"""A lock between processes that only saves work: builds are correct without it.

So if its holder falls silent, or it does not reach across nodes, the others build for themselves.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from filelock import BaseFileLock, FileLock, Timeout

from kernel_loader.op_builder.deadline import Deadline
from kernel_loader.op_builder.errors import announce
from kernel_loader.op_builder.store import PULSE, make_folder, write_atomically

ANNOUNCE_AFTER = 3.0  # seconds
LONGEST_SILENCE = 10.0  # the holder is stopped, or is a fork that inherited the lock


@contextlib.contextmanager
def build_lock(folder: str, title: str, deadline: Deadline) -> Iterator[Callable[[], None]]:
    """Yields a function to call now and then, which tells those who wait that we are alive."""
    pulse = os.path.join(folder, PULSE)

    def beat() -> None:
        with contextlib.suppress(OSError):
            write_atomically(pulse, os.urandom(8))

    lock = FileLock(os.path.join(folder, "lock"), mode=0o664)
    try:
        make_folder(folder)
        _acquire(lock, pulse, title, deadline)
    except (OSError, NotImplementedError) as error:
        announce(f"building {title} without a lock: {error}")
    try:
        yield beat
    finally:
        with contextlib.suppress(OSError):
            os.unlink(pulse)
        with contextlib.suppress(OSError):
            lock.release()


def _acquire(lock: BaseFileLock, pulse: str, title: str, deadline: Deadline) -> None:
    started = heard = time.monotonic()
    last_beat, announced = _read(pulse), False
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0.5)
            return
        deadline.check("another process that is building it")
        now, beat = time.monotonic(), _read(pulse)
        if beat != last_beat:
            last_beat, heard = beat, now
        if now - heard > LONGEST_SILENCE:
            raise TimeoutError("the process that holds it is making no progress")
        if not announced and now - started > ANNOUNCE_AFTER:
            announce(f"waiting for another process to build {title}")
            announced = True


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None
