"""Missing, failing and old compilers, and instruction sets."""

import platform
import shutil
import sys
from pathlib import Path

import pytest

from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder import isa
from kernel_loader.op_builder.environment import SettingError
from tests.support.build_project import KERNEL, REAL_CXX

BEST = isa.supported_isas()[-1]
needs_avx2 = pytest.mark.skipif("avx2" not in isa.supported_isas(), reason="needs AVX2")


def refusal_of(extension):
    with pytest.raises(RefusalError) as caught:
        extension.build_jit()
    return caught.value.refusal


@pytest.fixture
def tiny(extension_of):
    return extension_of(CpuExtension)


@pytest.mark.parametrize(
    ("variable", "value", "words", "broken"),
    [
        ("CXX", "/no/such/compiler", "CXX is '/no/such/compiler'", True),
        ("PATH", "", "no C++ compiler: none is on PATH", True),
        ("KERNEL_LOADER_JIT", "off", "KERNEL_LOADER_JIT=0", False),
    ],
)
def test_not_being_able_to_compile_is_known_beforehand(
    project, tiny, monkeypatch, variable, value, words, broken
):
    monkeypatch.setenv(variable, value)
    refusal = refusal_of(tiny)

    assert words in refusal.reason
    assert refusal.fix
    assert refusal.broken == broken
    assert list(tiny._machine_refusals(this_machine())) == [refusal]
    assert not project.cache.exists()


def test_the_build_state_follows_the_cache(tiny):
    assert tiny._build_state() == "jit"
    tiny.build_jit()
    assert tiny._build_state() == "cached"


def test_a_failed_build_gives_its_cause_every_time_and_is_not_repeated(project, tiny, monkeypatch):
    monkeypatch.setenv("CXX", str(project.compiler()))
    project.set_value("no_such_name")
    first, second = refusal_of(tiny), refusal_of(tiny)

    assert first == second
    assert first.broken
    assert "no_such_name" in first.reason
    assert "no_such_name" in Path(first.reason.rpartition("full log: ")[2]).read_text()
    assert project.compilations() == 1

    project.set_value(5)
    assert tiny.build_jit().answer() == 5


@pytest.mark.parametrize("script", ["exit 0", "exit 1", "kill -9 $$"])
def test_a_compiler_that_makes_nothing_is_a_failed_build(project, tiny, monkeypatch, script):
    monkeypatch.setenv("CXX", str(project.compiler(script)))

    assert f"({BEST}) with {project.root / 'cxx'} failed" in refusal_of(tiny).reason


def test_a_library_that_does_not_load_is_explained(extension_of):
    text = 'extern "C" int absent(); int f() { return absent(); } int g = f();'

    assert "absent" in refusal_of(extension_of(CpuExtension, text)).reason


def test_an_old_libstdcxx_is_explained(project):
    code = """
Tiny()._build_state()
def old(path): raise OSError("libstdc++.so.6: version `GLIBCXX_3.4.32' not found")
ctypes.CDLL = old
answer()
"""
    assert "CXXFLAGS=-static-libstdc++" in project.fail(code)


def test_our_libraries_do_not_need_libstdcxx(project, tiny):
    tiny.build_jit()

    assert b"libstdc++" not in project.libraries()[0].read_bytes()


@pytest.mark.parametrize("prelude", ["", "sys.modules['ninja'] = None\n"], ids=["venv", "absent"])
def test_ninja_need_not_be_on_path(project, prelude):
    assert project.run(prelude + "print(answer())", PATH="", CXX=REAL_CXX)[0] == "1"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("KERNEL_LOADER_ISA", "sse9"),
        ("KERNEL_LOADER_ISA", "avx2" if BEST == "neon" else "neon"),
        ("KERNEL_LOADER_JIT", "maybe"),
        ("MAX_JOBS", "0"),
        ("KERNEL_LOADER_BUILD_TIMEOUT", "0"),
        ("KERNEL_LOADER_BUILD_TIMEOUT", "nan"),
        ("KERNEL_LOADER_BUILD_TIMEOUT", "5m"),
        ("CXXFLAGS", "-D'open"),
    ],
)
def test_a_bad_setting_is_named(tiny, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)

    with pytest.raises(SettingError, match=variable):
        tiny.build_jit()


def test_the_instruction_set_is_read_at_each_load(project):
    code = f"""
for name in {isa.supported_isas()}:
    os.environ["KERNEL_LOADER_ISA"] = name.upper()
    print(isa())
"""
    assert project.run(code)[0].split() == list(isa.supported_isas())


@pytest.mark.skipif(isa.architecture() != "x86_64", reason="x86 only")
def test_glibc_and_torch_find_the_same_instruction_sets():
    found = [name for name in isa.architecture_isas()[1:] if isa._torch_finds(name)]

    assert found == list(isa.supported_isas()[1:])


@needs_avx2
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_a_cache_filled_on_a_newer_cpu_is_not_run_on_an_older(project, monkeypatch):
    assert project.run("print(isa())")[0] == BEST
    project.run(KERNEL_LOADER_ISA="generic")
    emulated = project.root / "python"
    emulated.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu Nehalem "{sys.executable}" "$@"\n')
    emulated.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(emulated))

    assert project.run("print(isa())") == ("generic", "")
    assert "this CPU lacks" in project.fail(KERNEL_LOADER_ISA="avx2")


@needs_avx2
def test_a_level_that_the_compiler_refuses_is_dropped_and_remembered(project):
    compiler = project.compiler('case "$*" in *-mavx2*) echo "error: -mavx2?"; exit 1;; esac')

    out, err = project.run("print(isa())", CXX=compiler)
    assert out == "generic"
    assert f"cannot compile for {BEST}" in err

    (project.root / "runs").unlink()
    assert project.run("print(isa())", CXX=compiler)[0] == "generic"
    assert not (project.root / "runs").exists()


def test_with_no_compiler_a_lower_level_serves_and_says_so(project):
    if BEST == "generic":
        pytest.skip("this CPU has one level")
    project.run(KERNEL_LOADER_ISA="generic")

    out, err = project.run("print(isa())", PATH="")

    assert out == "generic"
    assert f"not the faster {BEST}" in err


def test_cxxflags_cannot_change_our_arithmetic_or_level(project):
    guard = "#if defined(__FAST_MATH__) || defined(__AVX__)\n#error overruled\n#endif\n"
    project.source.write_text(guard + KERNEL)
    flags = "-Ofast -ffast-math -march=native -mavx2 -DEXTRA=4"

    assert project.run(CXXFLAGS=flags, KERNEL_LOADER_ISA="generic")[0] == "5"


def test_a_users_fast_math_does_not_flush_the_processs_denormals(project):
    project.base = ("core.bases.cpp", "_CppExtension")
    code = "tiny = 1e-310; answer(); print(tiny * 2 > 0)"

    assert project.run(code, CXXFLAGS="-ffast-math")[0] == "True"


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_a_native_build_is_not_shared_with_another_cpu(project):
    project.base = ("core.bases.cpp", "_CppExtension")
    other_cpu = "import kernel_loader.op_builder.isa as cpu; cpu.cpu_fingerprint = lambda: 'x'\n"
    state = "print(Tiny()._build_state())"
    project.run(CXXFLAGS="-march=native")

    assert project.run(state, CXXFLAGS="-march=native")[0] == "cached"
    assert project.run(other_cpu + state, CXXFLAGS="-march=native")[0] == "jit"


def test_max_jobs_caps_the_compilers_that_run_at_once(project, extension_of, monkeypatch):
    busy = project.root / "busy"
    alone = f'mkdir "{busy}" || exit 1; sleep 0.1; rmdir "{busy}"'
    monkeypatch.setenv("CXX", str(project.compiler(alone)))
    monkeypatch.setenv("MAX_JOBS", "1")
    second = project.source.with_name("second.cpp")
    second.write_text("int second() { return 2; }")

    library = extension_of(CpuExtension, sources_files=[project.source, second]).build_jit()

    assert library.answer() == 1
    assert len((project.root / "runs").read_text().splitlines()) == 3
