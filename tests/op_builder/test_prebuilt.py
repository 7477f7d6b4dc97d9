"""`setup_options` on a tiny package, through setuptools itself. test_installs.py adds pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_loader.op_builder.isa import architecture_isas
from tests.support.build_project import IMPORT_ROOT, KERNEL, Project, clean_environment

SETUP = """
from setuptools import setup
from kernel_loader.packaging import setup_options
from tiny import EXTENSIONS
setup(name="tiny", packages=["tiny"], package_data={{"": {data}}}, **setup_options(EXTENSIONS))
"""
PACKAGE = """
from kernel_loader import _CppExtension, _CudaExtension
class Plain(_CppExtension):
    name, op = "tiny_cpp", "tiny"
    def sources_files(self): return ["kernel.cpp"]
class Gpu(_CudaExtension):
    name = "other_cuda"
    def is_available(self): return False
    def sources_files(self): return ["kernel.cpp"]
EXTENSIONS = [Plain, Gpu]
"""
AS_IN_COLOSSALAI = """
import setuptools
from kernel_loader import _Extension
class Old(_Extension):
    def __init__(self): super().__init__("old", support_aot=True, support_jit=False)
    def build_aot(self): return setuptools.Extension("tiny._old", ["tiny/kernel.cpp"])
EXTENSIONS = [Old]
"""
PER_ISA = """
from kernel_loader.extensions.shared.cpu import CpuExtension
class Plain(CpuExtension):
    name, op = "tiny_cpu", "tiny"
    def sources_files(self): return ["kernel.cpp"]
EXTENSIONS = [Plain, Plain]  # as two extensions that share a library
"""
LOAD = "from tiny import Plain; print(Plain()._build_state(), Plain().build_jit().answer())"


class Package:
    def __init__(self, root):
        self.root, self.source, self.built = root, root / "source", root / "source/build/lib"
        (self.source / "tiny").mkdir(parents=True)
        self.write("setup.py", SETUP.format(data=["*.h", "*.cpp"]))
        self.write("tiny/__init__.py", PACKAGE)
        self.write("tiny/kernel.cpp", KERNEL)
        self.write("tiny/value.h", "#define VALUE 1")

    def write(self, name, text):
        (self.source / name).write_text(text)
        os.utime(self.source / name, (1e9, 1e9))

    def python(self, *words, cwd, status, **settings):
        settings = {"KERNEL_LOADER_CACHE": self.root / "cache", **settings}
        done = subprocess.run(
            [sys.executable, "-B", *words],
            cwd=cwd,
            env=clean_environment(**settings),
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return (done.stderr if status else done.stdout).strip()

    def build(self, status=0, **settings):
        words = ("setup.py", "build", "--build-lib", self.built)
        return self.python(*words, cwd=self.source, status=status, **{"BUILD_EXT": 1, **settings})

    def load(self, folder=None, status=0, **settings):
        return self.python("-c", LOAD, cwd=folder or self.built, status=status, **settings)

    def libraries(self):
        return sorted(self.built.rglob("*.so"))


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path)


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    made = Package(tmp_path_factory.mktemp("prebuilt"))
    made.build()
    return made.built


@pytest.fixture
def installed(package, built_once):
    shutil.copytree(built_once, package.built)
    return package


def test_a_prebuilt_library_needs_no_compiler_and_ignores_compiler_settings(installed):
    assert installed.load(PATH="") == "aot 1"
    assert installed.load(CXX="false", CXXFLAGS="-DEXTRA=5") == "aot 1"
    assert not (installed.root / "cache").exists()


def test_a_prebuilt_library_of_other_sources_is_not_opened(installed):
    (installed.built / "tiny/value.h").write_text("#define VALUE 2")

    assert "made for other sources" in installed.load(status=1, PATH="")
    assert installed.load() == "jit 2"


def test_a_prebuilt_library_outlives_edits_of_our_header_until_its_version_rises(package):
    ours = package.root / "ours/kernel_loader"
    skipped = shutil.ignore_patterns("__pycache__", "ops", "integrations", "compat")
    shutil.copytree(Path(IMPORT_ROOT, "kernel_loader"), ours, ignore=skipped)
    release = {"PYTHONPATH": ours.parent}
    package.write("tiny/kernel.cpp", "#include <kernel_loader.h>\n" + KERNEL)
    package.build(**release)

    for header in ("include/kernel_loader.h", "abi.h"):
        with open(ours / "extensions/shared/csrc" / header, "a") as file:
            file.write("int added_later();\n")
    assert package.load(PATH="", **release) == "aot 1"

    base = ours / "extensions/core/bases/cpp.py"
    base.write_text(base.read_text().replace("ABI_VERSION = ", "ABI_VERSION = 1 + "))
    assert "made for other sources" in package.load(status=1, PATH="", **release)


def test_a_damaged_prebuilt_library_is_not_opened(installed):
    (library,) = installed.libraries()
    os.truncate(library, 4096)

    assert "prebuilt library is damaged" in installed.load(status=1, KERNEL_LOADER_JIT=0)
    assert installed.load() == "jit 1"


def test_a_prebuilt_library_of_another_architecture_is_not_opened(installed):
    elsewhere = "import platform; platform.machine = lambda: 'riscv64'\n" + LOAD

    assert "another system" in installed.python(
        "-c", elsewhere, cwd=installed.built, status=1, PATH=""
    )


def test_a_second_build_ships_nothing_of_the_first(installed):
    installed.write("tiny/value.h", "#define VALUE 2")
    installed.build(BUILD_EXT="TINY")
    assert installed.load(PATH="") == "aot 2"
    assert len(installed.libraries()) == 1

    installed.build(BUILD_EXT="off", CXX="/no/such/compiler")
    assert not installed.libraries()


def test_each_instruction_set_is_built_once(package):
    package.write("tiny/__init__.py", PER_ISA)
    counter = Project(package.root / "counter")
    package.build(CXX=counter.compiler())

    built = {library.parent.name.split("-")[1] for library in package.libraries()}
    assert built == set(architecture_isas())
    assert counter.compilations() == len(built)
    assert package.load(PATH="", KERNEL_LOADER_ISA="generic") == "aot 1"


def test_a_setuptools_extension_from_build_aot_is_built(package):
    package.write("tiny/__init__.py", AS_IN_COLOSSALAI)
    package.build()

    assert [library.name.split(".")[0] for library in package.libraries()] == ["_old"]


@pytest.mark.parametrize(
    ("files", "settings", "words"),
    [
        ({"tiny/value.h": "#error out of cheese"}, {}, "out of cheese"),
        ({"setup.py": SETUP.format(data=["*.cpp"])}, {}, "tiny/value.h, which the wheel would"),
        ({}, {"CXX": "/no/such/compiler"}, "no C++ compiler"),
        ({}, {"BUILD_EXT": "tiny_cpp,typo"}, "BUILD_EXT names 'typo'"),
        ({}, {"BUILD_EXT": "other_cuda", "CUDA_HOME": "/no/such"}, "no CUDA compiler"),
    ],
)
def test_a_build_that_fails_says_why(package, files, settings, words):
    for name, text in files.items():
        package.write(name, text)
    error = package.build(status=1, **settings)

    assert words in error
    assert "Traceback" not in error


def test_describing_every_build_needs_only_the_standard_library(package):
    code = """
from kernel_loader.extensions import all_extensions
specs = {spec for cls in all_extensions() if cls.support_aot for spec in cls().build_aot()}
print(len({spec.entry_name(spec.scan()) for spec in specs}) == len(specs) > 0)
"""
    assert package.python("-S", "-c", code, cwd=Path(IMPORT_ROOT), status=0) == "True"
