"""What --target cannot show: the real AVX-512 headers, and Python on an older CPU."""

import os
import subprocess
import sys

import pytest

from kernel_loader.extensions import all_extensions
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder.isa import ISAS, supported_isas
from tests.dispatch.toys import ROOT
from tests.extensions.shared.csrc.targets import ON_X86, WARNINGS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ON_X86, reason="needs an x86-64 host")]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("isa", ["avx512", "avx512_bf16", "amx"])
def test_avx512_compiles_without_a_warning(compiler, isa, tmp_path):
    ours = [kind for kind in all_extensions() if issubclass(kind, CpuExtension)]
    specs = [kind().spec_for(isa) for kind in ours if isa in (*ISAS, *kind._extra_isas)]
    sources = sorted({source for spec in specs for source in spec.sources})
    command = [compiler, *specs[0].cxx_flags, f"-I{specs[0].include_dirs[0]}", *WARNINGS, "-O0"]
    # Reading immintrin.h would otherwise be most of the work for each file.
    header = tmp_path / "intrinsics.h"
    header.write_text("#include <immintrin.h>\n")
    subprocess.run([*command, "-x", "c++-header", header, "-o", f"{header}.gch"], check=True)
    # A feature that the flags lack shows only in code generation, and in the smaller set first.
    action = "-S" if isa == "avx512" else "-fsyntax-only"
    command += [action, "-include", header, *sources]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif("avx2" not in supported_isas(), reason="this CPU lacks avx2")
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "generic")])
def test_the_instruction_set_is_chosen_by_cpuid(cpu, isa):
    code = "from kernel_loader.op_builder.isa import chosen_isa; print(chosen_isa())"
    assert python_on(cpu, code) == isa


@pytest.mark.skipif("avx2" not in supported_isas(), reason="this CPU lacks avx2")
def test_attention_runs_on_a_cpu_with_avx2_only():
    code = """if True:
        import re, torch
        from kernel_loader import KernelLoader
        x = torch.randn(1, 70, 1, 16)
        out = KernelLoader().load("flash_attention_cpu")(x, x, x)[0, :, 0]
        x = x[0, :, 0].double()
        assert (out - (x @ x.T / 4).softmax(-1) @ x).abs().max() < 1e-5
        print(*{*re.findall(r"/flash_attention_cpu-(\\w+)-\\w+/", open("/proc/self/maps").read())})
    """
    assert python_on("Haswell", code) == "avx2"


def python_on(cpu, code):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", code]
    environment = os.environ | {"KERNEL_LOADER_ISA": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
