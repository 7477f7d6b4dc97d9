"""Files named `*_values.py` need TRITON_INTERPRET=1, and `*_compiles.py` need it off."""

import types

import pytest

from kernel_loader.extensions.core.bases import triton_kernels
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from tests.extensions.shared.triton.compiled import TARGETS
from tests.extensions.shared.triton.interpreter import (
    call_helpers_directly,
    keep_assertions,
    mend_bfloat16,
    sum_float32_in_order,
)


@pytest.fixture
def _any_dtype_on_a_cpu(monkeypatch):
    monkeypatch.setattr(TritonKernels, "_interpreted_dtypes", TritonKernels.dtypes)
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")


@pytest.fixture
def interpreted(monkeypatch, _any_dtype_on_a_cpu):
    """Loaded by name, our Triton extensions serve CPU tensors, in the half types too."""
    mend_bfloat16(monkeypatch)
    sum_float32_in_order(monkeypatch)
    keep_assertions(monkeypatch)
    call_helpers_directly(monkeypatch)


@pytest.fixture
def compiled_for(monkeypatch, _any_dtype_on_a_cpu):
    """Given a target, each launch on CPU tensors compiles and runs nothing. A list gets them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from kernel_loader.extensions.shared.triton import launch

    run, kernels = JITFunction.run, []

    def compile_only(self, *args, warmup, **options):
        kernels.append(run(self, *args, warmup=True, **options))

    def use(name):
        target = TARGETS[name]
        driver = types.SimpleNamespace(
            get_current_device=lambda: name,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*target.triton),
        )
        monkeypatch.setattr(type(triton.runtime.driver), "active", driver, raising=False)
        monkeypatch.setattr(triton.runtime.driver, "active", driver, raising=False)
        facts = launch.GpuFacts(name, target.processors, target.shared_bytes)
        monkeypatch.setattr(launch, "INTERPRETER", facts)
        return kernels

    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(triton_kernels, "is_interpreted", lambda: True)
    return use
