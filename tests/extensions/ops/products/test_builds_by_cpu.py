"""Which instruction set each kind of product is built for, on CPUs that this machine is not."""

import ctypes
from types import SimpleNamespace

import pytest

from kernel_loader.extensions.ops.attention.cpu import FlashAttentionCpu
from kernel_loader.extensions.ops.linear import LinearCpu
from kernel_loader.extensions.ops.quantized import QuantizedLinearCpu
from kernel_loader.extensions.shared import cpu
from kernel_loader.op_builder import isa as isas
from kernel_loader.op_builder import jit
from tests.support.machines import pretend_cpu

AVX2, NEON = ("generic", "avx2"), ("generic", "neon")
AVX512, BF16 = (*AVX2, "avx512"), (*AVX2, "avx512", "avx512_bf16")
AMD, INTEL = "AuthenticAMD", "GenuineIntel"


@pytest.mark.parametrize(
    ("vendor", "supported", "extras", "cap", "attention_linear_quantized"),
    [
        (AMD, BF16, "avx512_vnni", "", "avx512_bf16 avx512_bf16 avx512_vnni"),
        (AMD, BF16, "avx512_vnni avx2_vnni", "avx512", "avx512 avx512 avx512"),
        (AMD, AVX2, "", "", "avx2 avx2 avx2"),
        (INTEL, BF16, "avx512_vnni", "", "avx512 avx512 avx512_vnni"),
        (INTEL, BF16, "avx512_vnni amx", "", "amx avx512 amx"),
        (INTEL, BF16, "avx512_vnni amx", "avx512_bf16", "avx512_bf16 avx512_bf16 avx512_vnni"),
        (INTEL, BF16, "avx512_vnni amx", "avx2", "avx2 avx2 avx2"),
        (INTEL, AVX512, "", "", "avx512 avx512 avx512"),
        (INTEL, AVX2, "avx2_vnni", "", "avx2 avx2 avx2_vnni"),
        ("", NEON, "neon_dot", "", "neon neon neon_dot"),
        ("", NEON, "neon_dot neon_i8mm neon_bf16", "", "neon_bf16 neon_bf16 neon_i8mm"),
        ("", NEON, "neon_dot neon_i8mm neon_bf16", "neon", "neon neon neon"),
    ],
)
def test_the_first_choice(vendor, supported, extras, cap, attention_linear_quantized, monkeypatch):
    pretend_cpu(monkeypatch, vendor, supported, extras.split(), cap)
    chosen = [kind()._specs()[0].isa for kind in (FlashAttentionCpu, LinearCpu, QuantizedLinearCpu)]
    assert chosen == attention_linear_quantized.split()


def test_a_wheel_has_every_build_that_this_cpu_asks_for():
    for extension in (FlashAttentionCpu(), LinearCpu(), QuantizedLinearCpu()):
        assert set(extension._specs()) <= set(extension.build_aot())


@pytest.mark.parametrize(
    ("system", "in_cpu", "status", "usable", "asks"),
    [
        ("linux", True, 0, True, 1),
        ("linux", True, -1, False, 1),
        ("linux", False, 0, False, 0),
        ("win32", True, 0, False, 0),
    ],
)
def test_amx_needs_leave_from_linux(system, in_cpu, status, usable, asks, monkeypatch):
    requests = []

    def syscall(*words):
        requests.append([word.value for word in words])
        return status

    monkeypatch.setattr(isas, "architecture", lambda: "x86_64")
    monkeypatch.setattr(isas, "_x86_has", lambda name: in_cpu)
    monkeypatch.setattr(isas, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(syscall=syscall))
    assert isas.cpu_has.__wrapped__("amx") == usable
    assert requests == [[158, 0x1023, 18]] * asks  # arch_prctl(ARCH_REQ_XCOMP_PERM, tile data)


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "found"),
    [(1 << 20, 0, "neon_dot"), (1 << 14, 1 << 13, "neon_i8mm"), (1 << 13, 1 << 14, "neon_bf16")],
)
def test_arms_sets_come_from_linux(hwcap, hwcap2, found, monkeypatch):
    libc = SimpleNamespace(getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry.value])
    monkeypatch.setattr(isas, "architecture", lambda: "aarch64")
    monkeypatch.setattr(isas, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libc)
    assert [*filter(isas.cpu_has.__wrapped__, isas.EXTRA_ISAS)] == [found]


@pytest.mark.parametrize(("wrong", "serving"), [(None, "amx"), (b"amx", "avx512_vnni")])
def test_a_set_that_fails_its_first_use_check_gives_way(wrong, serving, monkeypatch, capsys):
    def load(specs, opener):
        check = {"kl_wrong_isa": lambda: wrong} if specs[0].isa == "amx" else {}
        return SimpleNamespace(isa=specs[0].isa, **check)

    pretend_cpu(monkeypatch, INTEL, BF16, ["avx512_vnni", "amx"])
    monkeypatch.setattr(cpu, "_wrong_isas", set())
    monkeypatch.setattr(jit, "load", load)
    assert [QuantizedLinearCpu().build_jit().isa for _ in range(2)] == [serving] * 2
    assert capsys.readouterr().err.count("not using amx") == bool(wrong)
    assert (FlashAttentionCpu()._specs()[0].isa == "amx") == (not wrong)
