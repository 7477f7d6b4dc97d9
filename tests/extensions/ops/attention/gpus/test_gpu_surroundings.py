"""What a GPU's host may lack or forbid, and how a GPU rounds."""

import sysconfig

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_loader.extensions.core.bases.triton import _TritonExtension
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from kernel_loader.extensions.ops.attention.triton import FlashAttentionTritonExtension
from tests.extensions.ops.attention.gpus.pretend import TORCH_CUDA, case_named, load, pretend
from tests.support.machines import H100, MadeUpMachine, machine
from tests.support.operators import Operators


class ThisHostWithAGpu(MadeUpMachine):
    lacks_for_c_modules = Machine.lacks_for_c_modules


@pytest.mark.parametrize("extension", [FlashAttentionTritonExtension(), _TritonExtension("own")])
def test_triton_steps_aside_quietly_if_it_cannot_build(monkeypatch, tmp_path, extension):
    def reasons():
        host = ThisHostWithAGpu(H100, packages={"triton": "3.7.1"})
        refusals = list(extension._machine_refusals(host))
        assert not any(refusal.broken for refusal in refusals)
        return "; ".join(map(str, refusals))

    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    assert "needs a C compiler" in reasons()
    with monkeypatch.context() as chosen:
        chosen.setenv("CC", "/opt/cc")
        assert reasons() == ""
    (tmp_path / "clang").touch(mode=0o755)
    assert "needs Python's headers" in reasons()
    (tmp_path / "Python.h").touch()
    assert reasons() == ""


def test_the_sync_debug_mode_does_not_fail_the_first_use_check(monkeypatch, torch_kernels):
    def read(tensor):
        if modes[-1] == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        return tensor

    pretend(monkeypatch, machine(H100), self_check=True)
    modes, arguments = [2], case_named("plain").arguments("float16")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.Tensor, "cpu", read)
    kernel = load(TORCH_CUDA)
    assert kernel.select(**arguments) == TORCH_CUDA and torch_kernels.calls == ["flash"]
    with Operators() as seen:
        kernel(**arguments)
    assert modes[-1] == 2 and not seen.host_reads


class ChainedProducts(TorchDispatchMode):
    """As cuBLAS in float32: each element is one chain of multiply-adds."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.bmm.default:
            return func(*args, **kwargs or {})
        total, (left, right) = torch.zeros(()), (x.double() for x in args)
        for n in range(left.shape[2]):
            total = (left[:, :, n, None] * right[:, None, n] + total).float()
        return total


@pytest.mark.parametrize("grad", ["", "qkv"])
def test_the_reference_is_accurate_on_wide_heads_with_a_gpus_products(grad):
    def on_a_gpu(**arguments):
        with ChainedProducts():
            return load("flash_attention_reference")(**arguments)

    arguments = with_grad(case_named("large_scores_wide_head").arguments("float32"), grad)
    assert mismatches(on_a_gpu, textbook, arguments, "float32") == []
