"""The instruction sets that we build for, and which of them this CPU runs."""

import ctypes
import functools
import os
import platform
import sys
from typing import NamedTuple

from kernel_loader.op_builder.environment import SettingError


class Isa(NamedTuple):
    architecture: str | None  # None suits any
    flags: tuple[str, ...]
    probe: str = ""  # compiles only if the compiler and its assembler know the set


def _x86(features: str, vector: str, expression: str) -> Isa:
    probe = f"#include <immintrin.h>\n{vector} probe({vector} x) {{ return {expression}; }}\n"
    return Isa("x86_64", tuple(f"-m{feature}" for feature in features.split()), probe)


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"

# Slowest first. Within an architecture, each set includes those before it.
ISAS = {
    "generic": Isa(None, ("-DKL_GENERIC",)),
    "avx2": _x86(_AVX2, "__m256", "_mm256_fmadd_ps(x, x, x)"),
    "avx512": _x86(_AVX512, "__m512", "_mm512_fmadd_ps(x, x, x)"),
    "avx512_bf16": _x86(
        f"{_AVX512} avx512bf16", "__m512", "_mm512_dpbf16_ps(x, (__m512bh)x, (__m512bh)x)"
    ),
    "neon": Isa("aarch64", (), "#include <arm_neon.h>\n"),
}

# Sets with integer dot products, by the set that each extends. Only kernels that multiply bytes
# are built for them, and KERNEL_LOADER_ISA does not name them.
WITH_BYTE_DOTS = {"avx2": "avx2_vnni", "avx512": "avx512_vnni", "neon": "neon_dot"}
ALL_ISAS = ISAS | {
    "avx2_vnni": _x86(f"{_AVX2} avxvnni", "__m256i", "_mm256_dpbusd_avx_epi32(x, x, x)"),
    "avx512_vnni": _x86(f"{_AVX512} avx512vnni", "__m512i", "_mm512_dpbusd_epi32(x, x, x)"),
    "neon_dot": Isa(
        "aarch64",
        ("-march=armv8.2-a+dotprod",),
        "#include <arm_neon.h>\nint32x4_t probe(int32x4_t s, int8x16_t x) "
        "{ return vdotq_s32(s, x, x); }\n",
    ),
}

# Where glibc's <sys/platform/x86.h> keeps each feature: (its leaf index, register, bit).
_CPUID_BITS = {
    "-mfma": (0, 2, 12),
    "-mf16c": (0, 2, 29),
    "-mavx2": (1, 1, 5),
    "-mavx512f": (1, 1, 16),
    "-mavx512dq": (1, 1, 17),
    "-mavx512bw": (1, 1, 30),
    "-mavx512vl": (1, 1, 31),
    "-mavx512vnni": (1, 2, 11),
    "-mavxvnni": (6, 0, 4),
    "-mavx512bf16": (6, 0, 5),
}
_AT_HWCAP, _HWCAP_DOT_PRODUCTS = 16, 1 << 20


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def architecture_isas(of: str | None = None) -> tuple[str, ...]:
    """Every set of this architecture or another, slowest first, whether or not this CPU has it."""
    suiting = (None, of or architecture())
    return tuple(name for name, isa in ISAS.items() if isa.architecture in suiting)


@functools.cache
def supported_isas() -> tuple[str, ...]:
    """The sets that this CPU and operating system run, slowest first."""
    names = architecture_isas()
    return tuple(name for name in names if ISAS[name].architecture != "x86_64" or _x86_has(name))


def chosen_isa() -> str:
    """The best supported set, unless KERNEL_LOADER_ISA names a lower one."""
    given, supported = os.environ.get("KERNEL_LOADER_ISA", "").strip(), supported_isas()
    name = given.lower() or supported[-1]
    if name not in supported:
        fault = "this CPU lacks" if name in ISAS else "is not an instruction set"
        raise SettingError(
            f"KERNEL_LOADER_ISA is {given!r}, which {fault}; use {' or '.join(supported)}"
        )
    return name


def usable_isas() -> tuple[str, ...]:
    """The chosen set, then each one below it."""
    supported = supported_isas()
    return supported[supported.index(chosen_isa()) :: -1]


def is_capped() -> bool:
    return bool(os.environ.get("KERNEL_LOADER_ISA", "").strip())


@functools.cache
def has_byte_dots(name: str) -> bool:
    """Whether this CPU runs that one of the sets in WITH_BYTE_DOTS."""
    if ALL_ISAS[name].architecture != architecture():
        return False
    if architecture() == "x86_64":
        return _x86_has(name)
    if sys.platform != "linux":
        return sys.platform == "darwin"  # every Mac on Arm has them
    return bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_DOT_PRODUCTS)


@functools.cache
def cpu_vendor() -> str:
    """Such as "AuthenticAMD" or "GenuineIntel"; empty if it is not known."""
    try:
        with open("/proc/cpuinfo") as lines:
            found = next((line for line in lines if line.startswith("vendor_id")), "")
    except OSError:
        found = platform.processor()
    return "".join(found.split()[-1:])


@functools.cache
def cpu_fingerprint() -> str:
    """Differs between CPUs for which `-march=native` may mean different code."""
    try:
        with open("/proc/cpuinfo") as lines:
            features = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        features = platform.node()
    return f"{supported_isas()} {features}"


def _x86_has(name: str) -> bool:
    # Both sources run CPUID. /proc/cpuinfo would describe the host of an emulator.
    try:
        read_leaf = ctypes.CDLL(None)["__x86_get_cpuid_feature_leaf"]  # glibc 2.33 and later
    except (AttributeError, OSError, TypeError):
        return _torch_finds(name)
    read_leaf.restype = ctypes.POINTER(ctypes.c_uint32 * 8)  # 4 registers as found, 4 as usable
    bits = (_CPUID_BITS[flag] for flag in ALL_ISAS[name].flags)
    return all(read_leaf(leaf).contents[4 + register] >> bit & 1 for leaf, register, bit in bits)


def _torch_finds(name: str) -> bool:
    import torch

    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        features = {f"-m{key.replace('_', '')}" for key in found if found[key]}
        features |= {"-mfma"} if "-mfma3" in features else set()
        return features.issuperset(ALL_ISAS[name].flags)
    name = {"avx512_vnni": "vnni"}.get(name, name)
    return bool(getattr(torch.cpu, f"_is_{name}_supported", bool)())
