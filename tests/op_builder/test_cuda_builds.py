"""CUDA builds with the real nvcc. GPUs are stand-ins, and no kernel is launched."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import _CudaExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.op_builder import cuda, nvcc
from kernel_loader.op_builder.environment import SettingError
from kernel_loader.op_builder.toolchain import find_nvcc
from tests.support.machines import machine

CUDA_KERNEL = """
#include "value.h"
__global__ void fill(int* out) { *out = VALUE; }
extern "C" int answer() { return VALUE + EXTRA; }
extern "C" int architecture(int index) { int all[] = {__CUDA_ARCH_LIST__, 0}; return all[index]; }
"""
HOST_PART = '#include <cuda_runtime_api.h>\nextern "C" int success() { return cudaSuccess + 7; }'

needs_nvcc = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")


@pytest.fixture
def gpus(monkeypatch):
    def show(*capabilities):
        monkeypatch.setattr(cuda, "visible_gpus", lambda: capabilities)

    show()
    return show


@pytest.fixture
def kernel(extension_of, gpus):
    return extension_of(_CudaExtension, CUDA_KERNEL, "kernel.cu", nvcc_flags=["-DEXTRA=10"])


def reasons(extension):
    return [refusal.reason for refusal in extension._machine_refusals(machine())]


@pytest.mark.parametrize(
    ("listed", "visible", "want"),
    [
        ("", (), ("8.0", "9.0+PTX")),
        ("", ((7, 5), (8, 6)), ("7.5", "8.6+PTX")),
        ("native", ((9, 0),), ("9.0+PTX",)),
        ("9.0a; 8.0+PTX,", (), ("8.0+PTX", "9.0a")),
        ("Ampere", ((8, 9),), ("8.0", "8.6+PTX")),
    ],
)
def test_architectures(project, monkeypatch, listed, visible, want):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)

    assert cuda.choose_architectures([], visible).architectures == want
    assert cuda.choose_architectures(["-arch=sm_80"], visible).architectures == ()


@pytest.mark.parametrize(
    ("architecture", "runs", "fails"),
    [("8.0", (8, 9), (9, 0)), ("8.6+PTX", (12, 0), (8, 0)), ("10.0a+PTX", (10, 0), (10, 3))],
)
def test_which_gpus_an_architecture_covers(architecture, runs, fails):
    assert cuda.covers([architecture], runs)
    assert not cuda.covers([architecture], fails)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sets(st.tuples(st.integers(5, 13), st.integers(0, 9)), min_size=1, max_size=4))
def test_the_choice_covers_every_visible_gpu_and_newer_ones(visible):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
        chosen = cuda.choose_architectures([], tuple(sorted(visible))).architectures

    assert all(cuda.covers(chosen, gpu) for gpu in [*visible, (14, 0)])
    assert not cuda.covers(chosen, (4, 9))


def test_a_bad_architecture_list_is_named(kernel, gpus, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_80")
    with pytest.raises(SettingError, match="TORCH_CUDA_ARCH_LIST is 'sm_80'"):
        kernel.load()

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    gpus((8, 6))
    with pytest.raises(RefusalError, match=r"no GPU here can run.*add 8\.6"):
        kernel.load()


def test_no_gpu_and_no_toolkit_are_reasons(project, kernel, monkeypatch):
    assert reasons(kernel) == ["no CUDA device is visible"]

    monkeypatch.setenv("FORCE_CUDA", "1")
    monkeypatch.setenv("CUDA_HOME", str(project.root))
    (reason,) = reasons(kernel)
    assert f"CUDA_HOME is '{project.root}', which has no bin/nvcc" in reason


def test_cpu_tensors_never_reach_it(kernel):
    assert list(kernel._call_refusals(Call("cpu", None, "float32"), machine()))
    assert not list(kernel._call_refusals(Call("cuda", 0, "float32"), machine()))


@needs_nvcc
def test_a_build_made_with_no_gpu_serves_the_gpus_it_covers(project, kernel, gpus, monkeypatch):
    library = kernel.load()
    assert library.answer() == 11
    assert [library.architecture(index) for index in range(3)] == [800, 900, 0]

    for gpu, state in {(8, 6): "cached", (12, 0): "cached", (7, 5): "jit"}.items():
        gpus(gpu)
        assert kernel._build_state() == state

    gpus((8, 0))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert kernel._build_state() == "jit"
    monkeypatch.setenv("CUDA_HOME", str(project.temp))  # as in an image with no toolkit
    assert kernel.load().answer() == 11


@needs_nvcc
def test_mixed_sources_in_an_odd_folder(project, extension_of, gpus, monkeypatch):
    odd = project.root / "a b,$x'é"
    shutil.copytree(project.header.parent, odd)
    (odd / "kernel.cu").write_text(CUDA_KERNEL)
    (odd / "host.cpp").write_text(HOST_PART)
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(odd / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    extension = extension_of(
        _CudaExtension,
        sources_files=[odd / "kernel.cu", odd / "host.cpp"],
        include_dirs=[odd, _CudaExtension().get_cuda_home_include()],
        nvcc_flags=["-DEXTRA=0", "-O3", "--use_fast_math", "-lineinfo"],
        cxx_flags=["-O3", "-pthread", "-Wl,--as-needed", "-lm"],
    )

    library = extension.load()

    assert (library.answer(), library.architecture(0), library.success()) == (1, 860, 7)


@needs_nvcc
def test_an_architecture_that_the_toolkit_lacks_is_explained(kernel, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "2.0")

    with pytest.raises(RefusalError, match="name architectures that it knows"):
        kernel.load()


@needs_nvcc
def test_a_toolkit_that_does_not_match_torch_is_explained(extension_of, gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "9.2")
    extension = extension_of(_CudaExtension, "#include <ATen/ATen.h>", "kernel.cu")

    with pytest.raises(RefusalError, match=r"is CUDA \d+\.\d, but torch was built with CUDA 9\.2"):
        extension.load()


@needs_nvcc
def test_a_toolkit_newer_than_the_driver_is_explained(kernel, gpus, monkeypatch):
    gpus((8, 0))
    monkeypatch.setattr(nvcc, "_driver_major", lambda: 9)

    with pytest.raises(RefusalError, match="driver runs only CUDA 9"):
        kernel.load()


@needs_nvcc
@pytest.mark.slow
def test_a_cu_file_can_define_torch_ops(extension_of, gpus, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    text = """
    #include <torch/library.h>
    __global__ void nothing() {}
    int64_t seven() { return 7; }
    TORCH_LIBRARY(own_cuda_ops, m) { m.def("seven", &seven); }
    """
    extension = extension_of(_CudaExtension, text, "kernel.cu", "own_cuda", nvcc_flags=["-O0"])

    assert extension.load().seven() == 7
