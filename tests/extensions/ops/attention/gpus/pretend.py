"""Running the GPU extensions on CPU tensors, as if they were on a made-up machine's first GPU."""

import contextlib

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention import contract
from kernel_loader.extensions.ops.attention.adapters.gpu_backends import GpuAttention
from kernel_loader.extensions.ops.attention.samples.cases import CASES
from tests.extensions.ops.attention.gpus.gpu_cases import TRAPS
from tests.support.conformance import assert_conforms

DAO = "flash_attention_dao_cuda"
XFORMERS = "flash_attention_xformers_cuda"
TRITON = "flash_attention_triton"
TORCH_CUDA = "flash_attention_torch_cuda"

needs_cudnn = pytest.mark.skipif(torch.__version__ < (2, 9), reason="this torch puts cuDNN last")

_call_refusals = GpuAttention._call_refusals


def pretend(monkeypatch, machine, self_check=False):
    def as_cuda(self, call, machine):
        return _call_refusals(self, call._replace(device="cuda"), machine)

    monkeypatch.setattr(GpuAttention, "_call_refusals", as_cuda)
    monkeypatch.setattr(GpuAttention, "devices", ("cuda", "cpu"))  # a traced program asks this
    monkeypatch.setattr(contract, "_MODE_BOUND_DEVICES", ("cpu", "meta", "cuda"))
    adapters = "extensions.ops.attention.adapters"
    for module in ("_dispatch.routing", f"{adapters}.gpu_backends", f"{adapters}.sdpa_cuda"):
        monkeypatch.setattr(f"kernel_loader.{module}.this_machine", lambda: machine)
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", str(int(self_check)))
    monkeypatch.setattr("kernel_loader._dispatch.self_check._outcomes", {})


@contextlib.contextmanager
def deterministic_mode(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(enabled)  # the public function imports the compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def load(name):
    return KernelLoader(strict=True).load(name)


def refusal(name, case, dtype, backward=False):
    """The extension's reasons to refuse the case; empty if it serves it."""
    try:
        load(name).select(**with_grad(case.arguments(dtype), case.grad if backward else ()))
    except NoKernelError as error:
        return "; ".join(error.reasons[name])
    return ""


def check(name, case, dtype, backward=True):
    assert_conforms(name, case.arguments(dtype), dtype, case.grad if backward else ())


def check_if_served(name, case, dtype):
    """With gradients if the extension allows, else without. Returns whether it served at all."""
    for backward in (True, False):
        if not refusal(name, case, dtype, backward):
            check(name, case, dtype, backward)
            return True
    return False


def case_named(name):
    return next(case for case in (*CASES, *TRAPS) if case.name == name)


def assert_compiles_to_the_same(name, case, dtype, backward=True, exactly=True):
    kernel, results = load(name), []
    torch._dynamo.reset()
    for function in (kernel, torch.compile(kernel, backend="aot_eager", fullgraph=True)):
        arguments = with_grad(case.arguments(dtype), case.grad if backward else ())
        outputs = function(**arguments)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        if backward:
            leaves = [arguments[leaf] for leaf in case.grad]
            outputs += torch.autograd.grad(outputs[0].float().square().sum(), leaves)
        results.append(outputs)
    torch.testing.assert_close(*results, rtol=0, atol=0 if exactly else 0.02)
