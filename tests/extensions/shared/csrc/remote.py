"""Sends the calls of our CPU kernels to runner.cpp, which may be built for another CPU.

A request begins with the library's path and a symbol. For a kernel's `About`, that is all, and the
reply holds its fields. For a kernel, it goes on with regions of memory (the packed argument first)
and the pointers to set between them; the reply holds the regions, then the kernel's error.
"""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest

from kernel_loader.extensions.core.bases.cpp import SOURCE_ROOT
from kernel_loader.extensions.runtime import native
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder.isa import EXTRA_ISAS
from tests.extensions.shared.csrc.arguments import Argument
from tests.extensions.shared.csrc.targets import TARGETS

_SANITIZER_OPTIONS = {
    # Leak checks need ptrace, which containers often forbid.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=268435456",
    "TSAN_OPTIONS": "halt_on_error=1",
}


class KernelCrash(AssertionError):
    pass


class Runner:
    def __init__(self, target, folder):
        self.target = target
        self.calls = 0
        self._program = os.path.join(folder, "runner")
        self._process = None
        self._lock = threading.Lock()
        source = Path(__file__).with_name("runner.cpp")
        flags = [flag for flag in target.flags if not flag.startswith("-O")]
        compiler = [target.compiler or "c++", "-std=c++17", "-pthread", *flags]
        compiler += [f"-I{SOURCE_ROOT}", "-DKL_ISA=runner"]
        subprocess.run([*compiler, source, "-ldl", "-o", self._program], check=True)

    def find(self, library, name):
        """In place of `NativeLibrary._find`, for a library that is made with its path."""
        path = library._binary
        with self._lock:
            self._send(_text(path) + _text(f"kl_{name}_about"))
            if not self._receive_number():
                return None
            version, size = self._receive_number(), self._receive_number()
            declaration = self._receive(self._receive_number()).decode()
        return partial(self._call, path, name, declaration), version, size, declaration

    def close(self):
        if self._process:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            self._process.stdout.close()
            self._process.wait()
            self._log.close()
        self._process = None

    def _call(self, path, name, declaration, packed):
        argument = Argument(packed, native._parse(name, declaration)[0])
        pointers = argument.pointers
        regions = [argument.span, *_merged(pointers.values())]
        request = [_text(path), _text(f"kl_{name}"), _numbers(len(regions))]
        for start, end in regions:
            request += [_numbers(end - start, start % 64), ctypes.string_at(start, end - start)]
        request.append(_numbers(len(pointers)))
        for holder, (start, _) in pointers.items():
            request.append(_numbers(*_place(holder, regions), *_place(start, regions)))
        held = {holder: ctypes.string_at(holder, 8) for holder in pointers}
        with self._lock:
            self.calls += 1
            self._send(b"".join(request))
            for start, end in regions:
                after = self._receive(end - start)
                if after != ctypes.string_at(start, end - start):  # inputs may be read-only
                    ctypes.memmove(start, after, end - start)
            for holder, address in held.items():
                ctypes.memmove(holder, address, 8)
            return self._receive(self._receive_number()) or None

    def _send(self, request):
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [*self.target.emulator, self._program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=os.path.dirname(self._program),  # for core files
                env=_SANITIZER_OPTIONS | dict(os.environ),
            )
        with contextlib.suppress(BrokenPipeError):  # _receive tells why
            self._process.stdin.write(request)
            self._process.stdin.flush()

    def _receive_number(self):
        return struct.unpack("=q", self._receive(8))[0]

    def _receive(self, size):
        reply = self._process.stdout.read(size)
        if len(reply) == size:
            return reply
        status = self._process.wait()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        self.close()
        raise KernelCrash(f"the kernel ended with status {status}\n{output}")


@contextlib.contextmanager
def session_on(name, folder):
    """Inside, every `_cpu` extension that gets loaded runs on this target, on three threads."""
    if name not in TARGETS:
        pytest.exit(
            f"--target is {name!r}; use {' or '.join(TARGETS)}", pytest.ExitCode.USAGE_ERROR
        )
    target = TARGETS[name]
    if obstacle := target.obstacle():
        pytest.skip(obstacle)
    with (
        contextlib.closing(Runner(target, folder)) as runner,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(
            CpuExtension, "build_jit", lambda ext: target.build(_spec_on(ext, target.isa))
        )
        patch.setattr(native.NativeLibrary, "_find", lambda *both: runner.find(*both))
        patch.setattr(native, "_threads", [lambda: 3])
        yield runner
    assert runner.calls, "no kernel ran on the target"


def _spec_on(extension, isa):
    """The build that a CPU with that set gets."""
    if isa not in extension._extra_isas:
        isa = EXTRA_ISAS.get(isa, isa)
    if extension._multiplies == "bytes" and isa == "avx512_bf16":
        isa = "avx512_vnni"
    return extension.spec_for(isa)


def _merged(spans):
    """Tensors that overlap must go on sharing their memory."""
    regions = []
    for start, end in sorted(spans):
        if regions and start < regions[-1][1]:
            regions[-1] = (regions[-1][0], max(end, regions[-1][1]))
        else:
            regions.append((start, end))
    return regions


def _place(address, regions):
    holders = [i for i, (start, end) in enumerate(regions) if start <= address < end]
    index = holders[0] if holders else regions.index((address, address))  # an empty tensor
    return index, address - regions[index][0]


def _numbers(*values):
    return struct.pack(f"={len(values)}q", *values)


def _text(text):
    return _numbers(len(os.fsencode(text))) + os.fsencode(text)
