"""Building with ziglang, here and for other systems. The slow tests need the real package."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from kernel_loader import _CppExtension
from kernel_loader.extensions import all_extensions
from kernel_loader.extensions.core import torch_private
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.extensions.shared.runner import Runner
from kernel_loader.op_builder import isa, toolchain, zig
from kernel_loader.op_builder.isa import EXTRA_ISAS
from kernel_loader.op_builder.target import WHEEL_TARGETS, describing_for, host
from kernel_loader.packaging import setup_options
from tests import ROOT
from tests.op_builder.test_prebuilt import PER_ISA, Package
from tests.support.build_project import IMPORT_ROOT, KERNEL, REAL_CXX

ZIG_FOLDER = os.environ.get("ZIG_FOLDER")  # where pip has put ziglang; see .ci/steps/packaging
needs_zig = pytest.mark.skipif(not ZIG_FOLDER, reason="ZIG_FOLDER is not set")

# Its `cc` links no C++ library, as zig's does not.
STAND_IN = """#!/bin/sh
echo "$*" >> {log}
[ "$1" = cc ] && driver={cc} || driver={cxx}
shift 3
exec $driver "$@"
"""
USES_STRINGS = """
#include <string>
extern "C" int answer() { return std::stoi(std::string(40, '0') + "7"); }
"""


@pytest.fixture
def no_zig(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.fixture
def zig_runs(project, monkeypatch):
    """Puts a stand-in in the place of every compiler, and gives the mode of each of its runs."""
    folder, log = project.root / "ziglang", project.root / "zig.log"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "zig").write_text(STAND_IN.format(log=log, cc=shutil.which("cc"), cxx=REAL_CXX))
    (folder / "zig").chmod(0o755)
    monkeypatch.syspath_prepend(project.root)
    monkeypatch.setenv("PATH", "")
    return lambda: [line.split()[0] for line in log.read_text().splitlines()]


def refusals(extension):
    return list(extension._machine_refusals(this_machine()))


def test_the_extra_is_the_fix_for_a_missing_compiler(extension_of, no_zig, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (refusal,) = refusals(extension_of(CpuExtension))

    assert refusal.fix.startswith('pip install "kernel-loader[compiler]"')
    assert f'compiler = ["{zig.REQUIREMENT}"]' in (ROOT / "pyproject.toml").read_text()


def test_the_systems_compiler_comes_first_and_cxx_is_never_passed_over(zig_runs, monkeypatch):
    assert toolchain.find_cxx().is_zig
    monkeypatch.setenv("PATH", os.path.dirname(REAL_CXX))
    assert not toolchain.find_cxx().is_zig
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert toolchain.find_cxx() is None


@pytest.mark.parametrize(
    ("text", "answer", "modes"),
    [(KERNEL, 1, ["c++", "cc"]), (USES_STRINGS, 7, ["c++", "cc", "c++"])],
    ids=["plain", "strings"],
)
def test_zig_links_its_cxx_library_only_at_need(extension_of, zig_runs, text, answer, modes):
    assert extension_of(_CppExtension, text).build_jit().answer() == answer
    assert zig_runs() == modes


def test_zig_is_never_given_sources_that_link_torch(extension_of, zig_runs):
    (refusal,) = refusals(extension_of(_CppExtension, "#include <torch/library.h>"))

    assert "no C++ compiler" in refusal.reason
    assert "[compiler]" not in refusal.fix


def test_windows_takes_no_compiler_but_zig(extension_of, no_zig, monkeypatch):
    monkeypatch.setenv("CXX", REAL_CXX)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(toolchain.CannotCompileError, match=r"ziglang.*\[compiler\]"):
            toolchain.toolchain_for(needs_nvcc=False)
        with pytest.raises(toolchain.CannotCompileError, match="WSL") as caught:
            toolchain.toolchain_for(needs_nvcc=False, is_linked=True)
    assert not caught.value.broken


def test_an_old_torch_on_windows_is_a_quiet_refusal(extension_of, monkeypatch):
    kernels = extension_of(_CppExtension, "#include <kernel_loader.h>")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(torch_private, "c_library", object)
        (refusal,) = refusals(kernels)

    assert (refusal.fix, refusal.broken) == ("upgrade torch", False)


def test_a_mac_without_developer_tools_has_no_compiler(project, no_zig, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(toolchain, "_APPLES_TOOLS", ())
    monkeypatch.delenv("DEVELOPER_DIR", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        assert toolchain.find_cxx() is None
        patch.setenv("DEVELOPER_DIR", str(tmp_path))
        assert toolchain.find_cxx().command == ("/usr/bin/c++",)


def test_without_glibc_torch_tells_each_feature_of_a_set(monkeypatch):
    alder_lake = {"avx2": True, "fma3": True, "f16c": True, "avx_vnni": True, "avx512_f": False}
    cascade_lake = alder_lake | {f"avx512_{part}": True for part in ("f", "bw", "dq", "vl", "vnni")}
    cascade_lake |= {"avx_vnni": False}
    x86 = [name for name, found in isa.ALL_ISAS.items() if found.architecture == "x86_64"]
    for cpu, sets in [
        (alder_lake, {"avx2", "avx2_vnni"}),
        (cascade_lake, {"avx2", "avx512", "avx512_vnni"}),
        (alder_lake | {"fma3": False}, set()),
    ]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", cpu.copy, raising=False)
        assert set(filter(isa._torch_finds, x86)) == sets


@pytest.mark.parametrize(
    ("settings", "asks"),
    [
        ({"BUILD_EXT": "1"}, False),
        ({"BUILD_EXT": "1", "PATH": ""}, True),
        ({"BUILD_EXT": "1", "CXX": "/no/such/compiler"}, False),
        ({"PATH": ""}, False),
        ({"BUILD_FOR": "win_amd64"}, True),
    ],
)
def test_a_build_asks_for_ziglang_only_at_need(extension_of, no_zig, monkeypatch, settings, asks):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    tiny = extension_of(CpuExtension)
    options = setup_options([lambda: tiny])

    assert options.get("setup_requires", []) == [zig.REQUIREMENT] * asks


def test_every_library_of_ours_follows_the_wheels_target():
    target = WHEEL_TARGETS["macosx_11_0_arm64"]
    with describing_for(target):
        specs = [spec for cls in all_extensions() if cls.support_aot for spec in cls().build_aot()]

    assert {spec.target for spec in specs} == {target}
    assert {isa.ALL_ISAS[spec.isa].architecture for spec in specs} == {None, "aarch64"}


def test_an_unknown_tag_is_named(monkeypatch):
    monkeypatch.setenv("BUILD_FOR", "windows")

    with pytest.raises(SystemExit, match=r"BUILD_FOR is 'windows'; use .*win_amd64"):
        setup_options([])


@pytest.fixture(scope="module")
def zig_cache(tmp_path_factory):
    """Shared, so that zig builds each system's C library once."""
    return tmp_path_factory.mktemp("zig")


@pytest.mark.slow
@needs_zig
def test_the_real_zig_builds_on_first_use_and_sees_each_edit(project, zig_cache):
    project.source.write_text("#ifdef __AVX__\n#error for this CPU alone\n#endif\n" + KERNEL)
    settings = {
        "PATH": "",
        "PYTHONPATH": os.pathsep.join([IMPORT_ROOT, ZIG_FOLDER]),
        "KERNEL_LOADER_CACHE": zig_cache,
        "KERNEL_LOADER_ISA": "generic",
    }
    for value in (1, 2):
        project.set_value(value)
        assert project.run(**settings)[0] == str(value)
    assert not list(zig_cache.rglob("libc++*"))
    project.set_value("no_such_name")
    assert "no_such_name" in project.fail(**settings)


@pytest.mark.slow
@needs_zig
@pytest.mark.parametrize("tag", WHEEL_TARGETS)
def test_a_wheel_for_each_system_has_what_that_system_looks_for(tmp_path, zig_cache, tag):
    package, target = Package(tmp_path), WHEEL_TARGETS[tag]
    package.write(
        "tiny/__init__.py",
        PER_ISA.replace("    def", f"    _extra_isas = {[*EXTRA_ISAS]}\n    def"),
    )
    settings = {"PYTHONPATH": os.pathsep.join([IMPORT_ROOT, ZIG_FOLDER]), "BUILD_FOR": tag}
    words = ("setup.py", "bdist_wheel")
    package.python(*words, cwd=package.source, status=0, KERNEL_LOADER_CACHE=zig_cache, **settings)
    with zipfile.ZipFile(package.source / f"dist/tiny-0.0.0-py3-none-{tag}.whl") as wheel:
        wheel.extractall(package.built)

    magic = {"linux": b"\x7fELF", "win32": b"MZ", "darwin": b"\xcf\xfa\xed\xfe"}[target.platform]
    assert all(library.read_bytes().startswith(magic) for library in package.libraries())
    there = f"""
import platform, sys, tiny
from kernel_loader.op_builder import jit
sys.platform, platform.machine = {target.platform!r}, lambda: {target.architecture!r}
for spec in tiny.Plain().build_aot():
    entry = jit.Entry(spec.prebuilt_dir + "/" + spec.prebuilt_name(spec.scan()))
    print(spec.isa, entry.find(spec, None))
"""
    found = package.python("-c", there, cwd=package.built, status=0)
    best = {"x86_64": "avx512_vnni", "aarch64": "neon_dot"}[target.architecture]
    assert "None" not in found
    assert {"generic", best} <= set(found.split())
    assert ("amx" in found.split()) == (target == ("linux", "x86_64"))
    if target == host():
        assert package.load(PATH="") == "aot 1"
        versions = subprocess.check_output(["objdump", "-p", *package.libraries()], text=True)
        assert all(int(minor) <= 28 for minor in re.findall(r"GLIBC_2\.(\d+)", versions))


@pytest.mark.slow
@needs_zig
def test_windows_has_every_header_that_our_kernels_include(zig_cache, monkeypatch):
    monkeypatch.syspath_prepend(ZIG_FOLDER)
    compiler = toolchain.find_zig(WHEEL_TARGETS["win_amd64"]).command
    headers = set()
    for cls in [Probes, Runner, *(cls for cls in all_extensions() if cls.support_aot)]:
        for text in cls().spec_for("avx2").scan().files.values():
            unconditional = re.sub(rb"^#if.*?^#endif", b"", text, flags=re.M | re.S)
            headers.update(re.findall(rb"^#include <.*>", unconditional, re.M))
    (zig_cache / "all.cpp").write_bytes(b"\n".join(sorted(headers - {b"#include <arm_neon.h>"})))

    assert b"#include <sched.h>" in headers
    settings = {"ZIG_GLOBAL_CACHE_DIR": str(zig_cache), "ZIG_LOCAL_CACHE_DIR": str(zig_cache)}
    subprocess.run([*compiler, "-c", "all.cpp"], cwd=zig_cache, env=settings, check=True)
