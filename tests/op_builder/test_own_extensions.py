"""Users' `_CppExtension` and `_TritonExtension` classes."""

import itertools
import sys
import types

import pytest
import torch

from kernel_loader import _CppExtension, _TritonExtension
from kernel_loader._dispatch.ranking import availability
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import RefusalError
from tests.support.build_project import KERNEL
from tests.support.machines import A100, machine

PYTHON_MODULE = """
#include <Python.h>
#include "value.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain"};
PyMODINIT_FUNC PyInit_plain() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
"""
PYBIND = """
#include <pybind11/pybind11.h>
#include "value.h"
// PYBIND11_MODULE(commented_out, m)
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("value", [] { return VALUE; }); }
"""
TORCH_PYBIND = """
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("twice", [](const at::Tensor& x) {
    TORCH_CHECK(x.dim() == 1, "x must be a vector");
    return x.mul(2);
  });
}
"""
TORCH_OPS = """
#include <torch/library.h>
#include "value.h"
int64_t value() { return VALUE; }
TORCH_LIBRARY(own_ops, m) { m.def("value", &value); }
"""


def test_a_class_written_for_colossalai_builds(project):
    class Old(_CppExtension):
        def __init__(self):
            super().__init__(name="old-style", priority=3)

        def is_available(self):
            return True

        def sources_files(self):
            return [self.csrc_abs_path(str(project.source)), ""]

        def include_dirs(self):
            return ["", str(project.header.parent)]

        def cxx_flags(self):
            return ["-O3", "", "-DEXTRA=VERSION_GE_1_5", "-lm", *self.version_dependent_macros]

    old = Old()

    assert (old.priority, old.support_aot, old.support_jit) == (3, True, True)
    assert old.load().answer() == 2


def test_relative_paths_start_at_the_module(project, monkeypatch):
    module = types.ModuleType("placed")
    module.__file__ = str(project.root / "placed.py")
    monkeypatch.setitem(sys.modules, "placed", module)

    class Placed(_CppExtension):
        __module__, name = "placed", "placed"

        def sources_files(self):
            return ["src/kernel.cpp"]

        def include_dirs(self):
            return ["include"]

    assert Placed().load().answer() == 1


def test_a_c_source_is_compiled_as_c(extension_of):
    text = "int answer(void) { int class = 4; return class; }"

    assert extension_of(_CppExtension, text, "kernel.c").load().answer() == 4


def test_a_changed_flag_gives_new_code(extension_of):
    for extra in (10, 20):
        extension = extension_of(_CppExtension, cxx_flags=[f"-DEXTRA={extra}"])
        assert extension.load().answer() == extra + 1


@pytest.mark.parametrize(
    ("sources", "words"),
    [(["absent.cpp"], "absent.cpp"), ([], "lists no file"), (["k.cu"], "_CudaExtension")],
)
def test_bad_sources_are_named(extension_of, sources, words):
    extension = extension_of(_CppExtension, sources_files=sources)
    (refusal,) = extension._machine_refusals(this_machine())

    assert words in str(refusal)
    with pytest.raises(RefusalError, match=words):
        extension.load()


def test_a_string_in_place_of_a_list_is_named(extension_of):
    with pytest.raises(TypeError, match=r"cxx_flags\(\) returned '-O3'"):
        extension_of(_CppExtension, cxx_flags="-O3").load()


def test_a_forgotten_export_is_named(extension_of):
    extension = extension_of(_CppExtension, "#include <kernel_loader.h>\nvoid forward() {}")
    with pytest.raises(RefusalError, match=r"exports no forward launch.*KL_EXPORT\(forward"):
        extension.load()


def test_without_support_jit_nothing_is_compiled(project, extension_of):
    extension = extension_of(_CppExtension)
    extension.support_jit = False

    with pytest.raises(RefusalError, match="not prebuilt"):
        extension.load()
    assert not project.cache.exists()


@pytest.mark.parametrize(
    ("text", "by_torch", "by_python"),
    [(KERNEL, False, False), (TORCH_OPS, True, False), (TORCH_PYBIND, True, True)],
    ids=["plain", "ops", "pybind"],
)
def test_the_key_holds_just_the_versions_that_matter(
    extension_of, monkeypatch, text, by_torch, by_python
):
    def key():
        (spec,) = extension_of(_CppExtension, text).build_aot()
        return spec.entry_name(spec.scan())

    keys = [key()]
    monkeypatch.setattr(torch.version, "git_version", "another")
    keys.append(key())
    monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: 2)
    keys.append(key())
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: "another")
    keys.append(key())

    assert [a != b for a, b in itertools.pairwise(keys)] == [by_torch, by_torch, by_python]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        pytest.param(PYTHON_MODULE, lambda module: module.value, id="c-api"),
        pytest.param(PYBIND, lambda module: module.value(), id="pybind", marks=pytest.mark.slow),
    ],
)
def test_a_python_module_is_imported_and_follows_its_header(project, extension_of, text, read):
    extension = extension_of(_CppExtension, text, cxx_flags=["-O0"])
    assert read(extension.load()) == read(extension.load()) == 1

    project.set_value(2)
    assert read(extension.load()) == 2


@pytest.mark.slow
def test_pybind_sources_take_tensors(extension_of):
    module = extension_of(_CppExtension, TORCH_PYBIND, cxx_flags=["-O0"]).load()

    assert module.twice(torch.tensor([1.0, 2.0])).tolist() == [2.0, 4.0]
    with pytest.raises(RuntimeError, match="x must be a vector"):
        module.twice(torch.ones(1, 1))


@pytest.mark.slow
def test_torch_ops_load_once_and_a_second_definition_is_an_error_not_a_crash(project, extension_of):
    extension = extension_of(_CppExtension, TORCH_OPS, cxx_flags=["-O0"])
    rival = torch.library.Library("own_ops", "DEF")
    with pytest.raises(RefusalError, match="already defined the torch op namespace 'own_ops'"):
        extension.load()
    del rival
    assert extension.load().value() == extension.load().value() == 1

    project.set_value(2)
    with pytest.raises(RefusalError, match="restart Python"):
        extension.load()


class OwnTriton(_TritonExtension):
    name = "own_triton"

    def build_jit(self):
        return abs


def triton_reasons(extension, *devices, **packages):
    return [found.reason for found in availability(extension, machine(*devices, packages=packages))]


def test_triton_needs_its_package_a_gpu_and_leave_to_compile(project, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert triton_reasons(OwnTriton()) == ["package triton is not installed", "no GPU is visible"]
    assert not list(OwnTriton()._machine_refusals(machine(A100, packages={"triton": "3.2"})))
    assert OwnTriton().load() is abs

    monkeypatch.setenv("KERNEL_LOADER_JIT", "0")
    assert "KERNEL_LOADER_JIT=0" in triton_reasons(OwnTriton(), A100, triton="3.2")[0]


def test_absent_hardware_is_no_reason_to_ask_for_a_compiler(extension_of, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    (refusal,) = availability(extension_of(_CppExtension, is_available=False), machine())

    assert not refusal.broken


@pytest.mark.parametrize("method", ["is_available", "is_hardware_available"])
def test_an_own_hardware_check_replaces_ours_and_can_reach_it(project, monkeypatch, method):
    monkeypatch.setattr("kernel_loader.extensions.core.bases.hardware_check.this_machine", machine)
    sure = type("Sure", (OwnTriton,), {method: lambda self: True})()
    asking = type("Asking", (OwnTriton,), {method: lambda self: getattr(OwnTriton, method)(self)})()

    assert triton_reasons(sure) == []
    assert (sure.is_available(), sure.is_hardware_available()) == (True, True)
    assert (asking.is_available(), asking.is_hardware_available()) == (False, False)
