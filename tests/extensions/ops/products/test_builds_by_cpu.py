"""Which instruction set each kind of product is built for, on CPUs that this machine is not."""

import pytest

from kernel_loader.extensions.ops.attention.cpu import FlashAttentionCpu
from kernel_loader.extensions.ops.linear import LinearCpu
from kernel_loader.extensions.ops.quantized import QuantizedLinearCpu
from kernel_loader.op_builder import isa as isas

AVX2 = ("generic", "avx2")
AVX512, BF16 = (*AVX2, "avx512"), (*AVX2, "avx512", "avx512_bf16")


@pytest.mark.parametrize(
    ("vendor", "supported", "dots", "cap", "floats", "integers"),
    [
        ("AuthenticAMD", BF16, ["avx512_vnni"], "", "avx512_bf16", "avx512_vnni"),
        ("AuthenticAMD", BF16, ["avx512_vnni", "avx2_vnni"], "avx512", "avx512", "avx512"),
        ("AuthenticAMD", AVX2, [], "", "avx2", "avx2"),
        ("GenuineIntel", BF16, ["avx512_vnni"], "", "avx512", "avx512_vnni"),
        ("GenuineIntel", BF16, ["avx512_vnni"], "avx512_bf16", "avx512_bf16", "avx512_vnni"),
        ("GenuineIntel", AVX512, [], "", "avx512", "avx512"),
        ("GenuineIntel", AVX2, ["avx2_vnni"], "", "avx2", "avx2_vnni"),
        ("", ("generic", "neon"), ["neon_dot"], "", "neon", "neon_dot"),
    ],
)
def test_the_first_choice(vendor, supported, dots, cap, floats, integers, monkeypatch):
    monkeypatch.setattr(isas, "cpu_vendor", lambda: vendor)
    monkeypatch.setattr(isas, "supported_isas", lambda: supported)
    monkeypatch.setattr(isas, "has_byte_dots", dots.__contains__)
    monkeypatch.setenv("KERNEL_LOADER_ISA", cap)
    chosen = [kind()._specs()[0].isa for kind in (FlashAttentionCpu, LinearCpu, QuantizedLinearCpu)]
    assert chosen == [floats, floats, integers]


def test_a_wheel_has_every_build_that_this_cpu_asks_for():
    for extension in (LinearCpu(), QuantizedLinearCpu()):
        assert set(extension._specs()) <= set(extension.build_aot())
