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


def _arm(features: str, sums: str, vector: str, product: str) -> Isa:
    function = f"{sums} probe({sums} s, {vector} x) {{ return {product}(s, x, x); }}"
    return Isa("aarch64", (f"-march=armv8.2-a+{features}",), f"#include <arm_neon.h>\n{function}\n")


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

# Sets that only some kernels gain from, with the set that each extends. KERNEL_LOADER_ISA does
# not name them.
EXTRA_ISAS = {
    "avx2_vnni": "avx2",
    "avx512_vnni": "avx512",
    "amx": "avx512_bf16",
    "neon_dot": "neon",
    "neon_i8mm": "neon",
    "neon_bf16": "neon",
}
LINUX_ONLY = {"amx", "neon_i8mm", "neon_bf16"}
ALL_ISAS = ISAS | {
    "avx2_vnni": _x86(f"{_AVX2} avxvnni", "__m256i", "_mm256_dpbusd_avx_epi32(x, x, x)"),
    "avx512_vnni": _x86(f"{_AVX512} avx512vnni", "__m512i", "_mm512_dpbusd_epi32(x, x, x)"),
    "amx": _x86(
        f"{_AVX512} avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16",
        "__m512",
        "({ _tile_dpbssd(0, 1, 2); _tile_dpbf16ps(0, 1, 2); x; })",
    ),
    "neon_dot": _arm("dotprod", "int32x4_t", "int8x16_t", "vdotq_s32"),
    "neon_i8mm": _arm("dotprod+i8mm", "int32x4_t", "int8x16_t", "vmmlaq_s32"),
    "neon_bf16": _arm("bf16", "float32x4_t", "bfloat16x8_t", "vbfdotq_f32"),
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
    "-mamx-bf16": (1, 3, 22),
    "-mamx-tile": (1, 3, 24),
    "-mamx-int8": (1, 3, 25),
    "-mavxvnni": (6, 0, 4),
    "-mavx512bf16": (6, 0, 5),
}
# Where Linux tells of each Arm set: (AT_HWCAP or AT_HWCAP2, bit).
_HWCAP_BITS = {"neon_dot": (16, 20), "neon_i8mm": (26, 13), "neon_bf16": (26, 14)}
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18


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
def cpu_has(name: str) -> bool:
    """Whether this process can run that one of EXTRA_ISAS."""
    if ALL_ISAS[name].architecture != architecture():
        return False
    if name in LINUX_ONLY and sys.platform != "linux":
        return False
    if architecture() == "x86_64":
        return _x86_has(name) and (name != "amx" or _linux_grants_tiles())
    if sys.platform != "linux":
        return sys.platform == "darwin"  # every Mac on Arm has them
    entry, bit = _HWCAP_BITS[name]
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)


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


def _linux_grants_tiles() -> bool:
    """Without leave, AMX faults. It holds for every thread of the process, and for its forks."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    return not ctypes.CDLL(None).syscall(*words)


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
        return features.issuperset(flag.replace("amx-", "amx") for flag in ALL_ISAS[name].flags)
    name = {"avx512_vnni": "vnni", "amx": "amx_tile"}.get(name, name)
    return bool(getattr(torch.cpu, f"_is_{name}_supported", bool)())
