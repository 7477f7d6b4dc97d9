"""What process.py does with a shell, on Windows: a job ends its processes with its last handle."""

import contextlib
import ctypes
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

assert sys.platform == "win32"

_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_SET_QUOTA_AND_TERMINATE = 0x101

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = ctypes.c_void_p


@contextlib.contextmanager
def in_job(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    options |= {"stdin": subprocess.DEVNULL, "creationflags": subprocess.CREATE_NO_WINDOW}
    with subprocess.Popen(command, **options) as process:
        job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        member = ctypes.c_void_p(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, process.pid))
        try:
            limits = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE)
            _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
            _kernel.AssignProcessToJobObject(job, member)
            yield process
        finally:
            process.kill()  # a sandbox may have refused it the job
            _kernel.CloseHandle(member)
            _kernel.CloseHandle(job)
