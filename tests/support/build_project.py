"""A tiny kernel on disk, and real processes that build and load it. None imports torch."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import kernel_loader

IMPORT_ROOT = str(Path(kernel_loader.__file__).parents[1])
REAL_CXX = shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")
SETTINGS = ("KERNEL_LOADER_", "CXX", "MAX_JOBS", "BUILD_", "FORCE_CUDA", "TORCH_CUDA_ARCH")
PATIENCE = 300  # seconds; reached only by a hang

KERNEL = """
#include "value.h"
#ifndef EXTRA
#define EXTRA 0
#endif
#define EXPORT extern "C" __attribute__((visibility("default")))
#define QUOTE(word) #word
#define NAME(macro) QUOTE(macro)
EXPORT int answer() { return VALUE + EXTRA; }
EXPORT const char* isa() { return NAME(KL_ISA); }
"""

PRELUDE = """
import ctypes, os, sys
from kernel_loader.extensions.{module} import {base}

class Tiny({base}):
    name, op = "tiny_cpu", "tiny"
    def sources_files(self): return [{source!r}]
    def include_dirs(self): return [{include!r}]

def answer(): return Tiny().build_jit().answer()
def isa(): return ctypes.CFUNCTYPE(ctypes.c_char_p)(("isa", Tiny().build_jit()))().decode()
"""


def clean_environment(**settings):
    kept = {key: value for key, value in os.environ.items() if not key.startswith(SETTINGS)}
    merged = {**kept, "PYTHONPATH": IMPORT_ROOT, **settings}
    return {key: str(value) for key, value in merged.items() if value is not None}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def obey_file_modes():
    """Run before exec: takes from root its right to write into read-only folders."""
    drop_from_bounding_set, dac_override = 24, 1
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(drop_from_bounding_set, dac_override, 0, 0, 0)


class Project:
    def __init__(self, root):
        self.root, self.cache, self.temp = root, root / "cache", root / "temp"
        self.source, self.header = root / "src" / "kernel.cpp", root / "include" / "value.h"
        for folder in (self.source.parent, self.header.parent, self.temp):
            folder.mkdir(parents=True)
        self.source.write_text(KERNEL)
        self.set_value(1)
        self.base = ("shared.cpu", "CpuExtension")
        self.processes = []

    def set_value(self, value):
        self.header.write_text(f"#define VALUE {value}\n")
        os.utime(self.header, (1e9, 1e9))  # so that no file time gives the change away

    def compiler(self, before="", flags="", name="cxx"):
        """The real compiler behind a script that counts its runs, and first runs `before`."""
        script, log = self.root / name, shlex.quote(str(self.root / "runs"))
        lines = ["#!/bin/sh", f'echo "$*" >> {log}', before, f'exec {REAL_CXX} {flags} "$@"']
        script.write_text("\n".join(lines) + "\n")
        script.chmod(0o755)
        return script

    def gated_compiler(self):
        """Its first run stops until `open_gate`; later runs go straight through."""
        inside, gate = (shlex.quote(str(self.root / name)) for name in ("inside", "gate"))
        wait = f"while [ -d {inside} ] && [ ! -e {gate} ]; do sleep 0.05; done"
        return self.compiler(f"if mkdir {inside} 2>/dev/null; then {wait}; fi")

    def wait_for_gate(self):
        wait_for((self.root / "inside").exists)

    def open_gate(self):
        (self.root / "gate").touch()

    def compilations(self):
        runs = self.root / "runs"
        lines = runs.read_text().splitlines() if runs.exists() else []
        return sum(line.endswith(self.source.name) for line in lines)

    def libraries(self):
        return sorted(self.cache.rglob("*.so"))

    def start(self, code="print(answer())", preexec_fn=None, **settings):
        module, base = self.base
        prelude = PRELUDE.format(
            module=module, base=base, source=str(self.source), include=str(self.header.parent)
        )
        defaults = {"KERNEL_LOADER_CACHE": self.cache, "TMPDIR": self.temp}
        process = subprocess.Popen(
            [sys.executable, "-c", prelude + code],
            env=clean_environment(**{**defaults, **settings}),
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=preexec_fn,
        )
        self.processes.append(process)
        return process

    def run(self, code="print(answer())", **settings):
        """What the process printed, as (stdout, stderr). It must succeed."""
        return finish(self.start(code, **settings))

    def fail(self, code="print(answer())", **settings):
        """The error that ended the process."""
        return finish(self.start(code, **settings), status=1)[1]

    def close(self):
        self.open_gate()
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stderr.close()


def finish(process, status=0):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, err
    return out.strip(), err
