"""Sends the calls of our CPU kernels to runner.cpp, which may be built for another CPU.

A request holds the library's path, the kernel's symbol, regions of memory (the packed argument
first), and the pointers to set between them. The reply holds the regions, then the kernel's error.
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

from kernel_loader.extensions import all_extensions, native
from kernel_loader.extensions.cpu_extension import CpuExtension
from tests.native.targets import TARGETS

_TENSOR = struct.Struct(f"=Qii{native.MAX_DIMS}q{native.MAX_DIMS}q")
_ITEM_BYTES = {code: dtype.itemsize for dtype, code in native._DTYPE_CODES.items()}
_TAKE_A_TABLE = ("adam_step", "sgd_step", "lamb_step", "grad_norm")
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
        subprocess.run([*compiler, source, "-ldl", "-o", self._program], check=True)

    def attach(self, library, path):
        for function in library.functions:
            function.entry = partial(self._call, path, function)

    def close(self):
        if self._process:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            self._process.stdout.close()
            self._process.wait()
            self._log.close()
        self._process = None

    def _call(self, path, function, argument):
        packed = ctypes.create_string_buffer(argument, len(argument))
        base = ctypes.addressof(packed)
        pointers = dict(_tensors(base, function.tensors))
        if function.name in _TAKE_A_TABLE:
            pointers |= dict(_table_entries(base + native._RUNTIME.size))
        regions = [(base, base + len(argument)), *_merged(pointers.values())]
        request = [_text(path), _text(f"kl_{function.name}"), _numbers(len(regions))]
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
            return self._receive(*struct.unpack("=q", self._receive(8))) or None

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
        patch.setattr(CpuExtension, "build_jit", lambda ext: target.build(_widest(ext, target.isa)))
        patch.setattr(native.NativeLibrary, "attach", lambda *both: runner.attach(*both))
        patch.setattr(native, "_runtime", lambda threads: native._RUNTIME.pack(0, 0, 3))
        yield runner
    assert runner.calls, "no kernel ran on the target"


def _widest(extension, isa):
    """The build of whichever extension has all this one's sources: one compilation serves both."""
    sources = set(extension.sources_files())
    ours = [kind() for kind in all_extensions() if issubclass(kind, CpuExtension)]
    covering = (other for other in ours if sources < set(other.sources_files()))
    return next(covering, extension).spec_for(isa)


def _tensors(argument, count):
    """For each tensor with memory: where its pointer is, and the addresses that it spans."""
    for index in range(count):
        holder = argument + native._RUNTIME.size + index * _TENSOR.size
        start, code, dims, *layout = _TENSOR.unpack(ctypes.string_at(holder, _TENSOR.size))
        sizes, strides = layout[:dims], layout[native.MAX_DIMS :]
        if start:
            last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=False))
            yield holder, (start, start + (last + 1) * _ITEM_BYTES[code] * all(sizes))


def _table_entries(tensor):
    """As `_tensors`, for the addresses that optimizer_step/table.py lists in one tensor."""
    start, _, _, rows, width, *_ = _TENSOR.unpack(ctypes.string_at(tensor, _TENSOR.size))
    cells = struct.unpack(f"={rows * width}q", ctypes.string_at(start, 8 * rows * width))
    for index, address in enumerate(cells[width:], width):
        if address and (column := index % width):
            size = cells[column] * _ITEM_BYTES[cells[index - column]]
            yield start + 8 * index, (address, address + size)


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
