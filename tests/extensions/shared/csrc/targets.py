"""Ways to build and run our CPU kernels other than this machine's own."""

import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from kernel_loader.op_builder import jit
from kernel_loader.op_builder.isa import EXTRA_ISAS, ISAS, architecture, cpu_has, supported_isas

ON_X86 = architecture() == "x86_64"
_HOST_ISA = "avx2" if ON_X86 else "neon"
_STAND_IN = str(Path(__file__).with_name("stand_in"))
# `(a < b) | (c < d) ? x : y` is how vector masks are combined.
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-Wno-bitwise-conditional-parentheses")
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DKL_SANITIZED")


class Target(NamedTuple):
    isa: str
    compiler: str | None = None  # None shares the library that users get on this machine
    flags: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()
    stand_in: bool = False  # AVX-512 and AMX intrinsics come from stand_in/immintrin.h

    def obstacle(self):
        """Why this CPU can never run it. A missing program is an error instead."""
        needed = _HOST_ISA if self.stand_in else self.isa
        cross_compiled = self.emulator and self.compiler
        return None if cross_compiled or _runs_here(needed) else f"this CPU lacks {needed}"

    def build(self, spec):
        """The path of the library, which the project's own builder compiles and caches."""
        if self.compiler:
            flags, folders = spec.cxx_flags, spec.include_dirs
            if self.stand_in:  # -mavx512f becomes -D__AVX512F__
                wide = [flag for flag in flags if flag.startswith(("-mavx512", "-mamx"))]
                flags = [flag for flag in flags if not flag.startswith("-m")]
                flags += ISAS[_HOST_ISA].flags
                flags += [f"-D__{flag[2:].upper().replace('-', '_')}__" for flag in wide]
                folders = (_STAND_IN, *folders)
            spec = spec._replace(
                name=f"{spec.name} {self.isa} {self.compiler}",
                isa=None,
                cxx_flags=(*flags, *WARNINGS, *self.flags),
                include_dirs=folders,
            )
        with mock.patch.dict(os.environ, {"CXX": self.compiler} if self.compiler else {}):
            return jit.load([spec], opener=str)


def _runs_here(isa):
    return cpu_has(isa) if isa in EXTRA_ISAS else isa in supported_isas()


def _neon(isa, cpu):
    if not ON_X86:
        return Target(isa)
    emulator = ("qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu")
    return Target(isa, "aarch64-linux-gnu-g++", ("-O1",), emulator)


def _x86(isa, cpu):
    return Target(isa, emulator=("qemu-x86_64", "-cpu", cpu))


def _avx512(isa):
    return Target(isa) if _runs_here(isa) else Target(isa, "clang++", ("-O0",), (), True)


# Unoptimised builds take a fraction of the time, and the cases are small.
TARGETS = {
    "avx512": _avx512("avx512"),
    "avx512_bf16": _avx512("avx512_bf16"),
    "amx": _avx512("amx"),
    "neon": _neon("neon", "cortex-a53"),
    "neon_dot": _neon("neon_dot", "cortex-a76"),
    "neon_i8mm": _neon("neon_i8mm", "max"),
    "neon_bf16": _neon("neon_bf16", "max"),
    "haswell": _x86("avx2", "Haswell"),
    "clang": Target(supported_isas()[-1], "clang++"),
    "sanitized_host": Target(_HOST_ISA, "clang++", ("-O0", *_SANITIZERS)),
    "sanitized": Target("avx512_bf16", "clang++", ("-O0", *_SANITIZERS), (), True),
    "sanitized_amx": Target("amx", "clang++", ("-O0", *_SANITIZERS), (), True),
    "races": Target(_HOST_ISA, "clang++", ("-O1", "-fsanitize=thread", "-DKL_SANITIZED")),
}
