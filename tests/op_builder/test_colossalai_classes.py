"""Extension classes in the forms that ColossalAI's projects give them."""

import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from kernel_loader import KernelLoader, _CudaExtension, _Extension, _TritonExtension
from kernel_loader.compat.colossalai import utils
from kernel_loader.op_builder import aot, cuda
from kernel_loader.op_builder.errors import BuildError
from tests.support.build_project import KERNEL, REAL_CXX

CLASSES = """
from kernel_loader import _CppExtension, _CudaExtension
from kernel_loader.compat.colossalai.utils import append_nvcc_threads, get_cuda_cc_flag

class Host(_CppExtension):
    def __init__(self):
        super().__init__(name="host_op")
    def sources_files(self):
        paths = [self.csrc_abs_path("kernel/body.cpp"), self.pybind_abs_path("op/glue.cpp"), ""]
        return self.strip_empty_entries(paths)
    def include_dirs(self):
        return super().include_dirs() + [""]

class Keeping(Host):
    def load(self):
        if self.cached_op is None:
            try:
                self.cached_op = self.import_op()
            except ImportError:
                self.cached_op = self.build_jit()
        return self.cached_op

class OwnBuild(Host):
    def build_aot(self):
        raise AssertionError("only setup.py asks for this")

class Device(_CudaExtension):
    def __init__(self):
        super().__init__(name="device_op")
    def sources_files(self):
        return [self.csrc_abs_path("kernel/body.cpp")]
    def nvcc_flags(self):
        return append_nvcc_threads(["-O3"] + get_cuda_cc_flag() + super().nvcc_flags())
"""
FILES = {
    "__init__.py": "",
    "extensions/pybind/op/classes.py": CLASSES,
    "extensions/pybind/op/glue.cpp": 'extern "C" int glued() { return 7; }',
    "extensions/csrc/kernel/body.cpp": KERNEL,
    "extensions/csrc/value.h": "#define VALUE 3",
}
MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "host_op"};
PyMODINIT_FUNC PyInit_host_op() { return PyModule_Create(&definition); }
"""


@pytest.fixture
def classes(project, monkeypatch):
    """A module in a package with ColossalAI's layout."""
    for name, text in FILES.items():
        path = project.root / "theirs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(project.root)
    yield importlib.import_module("theirs.extensions.pybind.op.classes")
    for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


def loaded(kind):
    return type("Loader", (KernelLoader,), {"REGISTRY": [kind]})().load()


def test_paths_start_at_the_extensions_folder(classes):
    for kind in (classes.Host, classes.Keeping, classes.OwnBuild):
        library = loaded(kind)
        assert (library.answer(), library.glued()) == (3, 7)


def test_a_file_beside_the_module_comes_first(classes):
    beside = Path(classes.__file__).parent / "csrc" / "kernel" / "body.cpp"
    beside.parent.mkdir(parents=True)
    beside.touch()
    assert classes.Host().sources_files()[0] == str(beside)


def test_import_op_gives_only_what_was_built_ahead_of_time(classes):
    host = classes.Host()
    with pytest.raises(ImportError, match=r"theirs\._C"):
        host.import_op()
    aot.prebuild([(spec, spec.prebuilt_dir) for spec in host.build_aot()])
    assert host.import_op().glued() == 7


def test_a_module_from_its_own_build_aot_loads_with_no_compiler(project, classes, monkeypatch):
    built = project.root / "theirs" / "_C" / "host_op.so"
    built.parent.mkdir()
    project.source.write_text(MODULE)
    flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    flags += ["-Wl,-undefined,dynamic_lookup"] * (sys.platform == "darwin")
    subprocess.run([REAL_CXX, *flags, project.source, "-o", built], check=True)
    importlib.invalidate_caches()
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert loaded(classes.OwnBuild).__file__ == str(built)


def test_a_cuda_class_gets_the_flags_and_headers_that_it_expects(classes, extension_of):
    (spec,) = classes.Device().build_aot()
    assert {"-DCOLOSSAL_WITH_CUDA", "-O3", "--threads"} <= set(spec.nvcc_flags)
    assert any(path.endswith("value.h") for path in spec.scan().files)
    assert spec.cuda.architectures

    (plain,) = extension_of(_CudaExtension).build_aot()
    assert "-DCOLOSSAL_WITH_CUDA" not in plain.nvcc_flags  # or its prebuilt library would be stale


def test_facts_may_be_set_under_their_private_names():
    class Bare(_Extension):
        def __init__(self):
            self._name, self._support_aot, self._support_jit = "bare", True, False

        def load(self):
            return self._name

    class WithProperty(Bare):
        name = property(lambda self: self._name)

    for kind in (Bare, WithProperty):
        assert (kind().name, kind().support_aot, kind().support_jit) == ("bare", True, False)
        assert loaded(kind) == "bare"
    usual = _CudaExtension("usual")
    usual._support_aot = False
    assert (usual._name, usual.support_aot, usual._support_jit) == ("usual", False, True)


def test_a_triton_class_may_ask_the_base_for_its_hardware():
    class Mine(_TritonExtension):
        def is_available(self):
            return self.is_hardware_compatible()

    assert Mine("mine").is_hardware_available() == _TritonExtension("plain").is_available()


def test_torchs_builds_get_a_folder_in_a_cache_that_is_safe(project):
    folder = Path(_Extension.get_jit_extension_folder_path())
    assert project.cache in folder.parents and torch.__version__ in folder.name
    project.cache.mkdir()
    project.cache.chmod(0o777)
    with pytest.raises(BuildError, match="world-writable"):
        _Extension.get_jit_extension_folder_path()


def test_the_toolkit_is_compared_with_torch(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="set CUDA_HOME"):
        utils.get_cuda_bare_metal_version(tmp_path)
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'nvcc: NVIDIA'; echo 'tools, release 12.4, V12.4.131'\n")
    nvcc.chmod(0o755)
    assert utils.get_cuda_bare_metal_version(tmp_path) == ("12", "4")

    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.warns(UserWarning, match=r"has CUDA 12\.4, but torch is built for 12\.8"):
        assert utils.check_system_pytorch_cuda_match(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(RuntimeError, match=r"built for 13\.0"):
        utils.check_system_pytorch_cuda_match(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ValueError, match="not built for CUDA"):
        utils.get_cuda_version_in_pytorch()


def test_the_other_utilities(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.9.0a0+git1234")
    assert utils.get_pytorch_version() == (2, 9, 0)
    utils.check_pytorch_version(2, 9)
    with pytest.raises(RuntimeError, match=r"needs at least 2\.10"):
        utils.check_pytorch_version(2, 10)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(utils.os, "environ", {})
    assert not utils.set_cuda_arch_list(None)
    assert cuda.choose_architectures([], ()).pinned

    utils.print_rank_0("hello")
    assert capsys.readouterr().out == "hello\n"
