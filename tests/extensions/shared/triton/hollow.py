"""The host's side of an H100, on CPU tensors. Triton runs all its own Python, but no kernel."""

import types
from typing import NamedTuple

import torch

from kernel_loader._dispatch import ops, routing
from kernel_loader.extensions.core import waiting
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.torch_private import empty_strided_cpu
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn_choice, cudnn_trial
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.cudnn_plans import Plans
from kernel_loader.extensions.runtime import kept
from tests.extensions.ops.attention.gpus.pretend import pretend
from tests.support.machines import H100, machine


class Started(NamedTuple):
    kernel: object  # one for each specialization
    grid: tuple
    stream: int
    arguments: tuple

    @property
    def is_direct(self):
        return not any(map(torch.is_tensor, self.arguments))


class HollowGpu:
    """`starts` has what reached a compiled kernel's launcher."""

    def __init__(self, monkeypatch, backend="cuda"):
        import triton
        from triton.backends.compiler import GPUTarget

        self.starts, self.stream = [], 0
        self.device = object()  # Triton keeps its kernels by device, and these must not last
        self._target = GPUTarget(
            *(("cuda", 90, 32) if backend == "cuda" else ("hip", "gfx942", 64))
        )
        driver = types.SimpleNamespace(
            get_current_device=lambda: self.device,
            get_current_stream=lambda device: self.stream,
            get_current_target=lambda: self._target,
        )
        monkeypatch.setattr(type(triton.runtime.driver), "active", driver, raising=False)
        monkeypatch.setattr(triton.runtime.driver, "active", driver, raising=False)
        real = triton.compiler.compile

        def compile_while_patched(*args, **options):  # each function keeps the one that it found
            is_patched = triton.compiler.compile is compile_while_patched
            return (self._compile if is_patched else real)(*args, **options)

        monkeypatch.setattr(triton.compiler, "compile", compile_while_patched)
        _route_as_on_a_gpu(monkeypatch, triton.__version__)

    def _compile(self, source, **_):
        from triton.compiler import CompiledKernel

        def run(x, y, z, stream, function, metadata, for_hooks, before, after, *arguments):
            assert (function, metadata) == ("function", "metadata")
            self.starts.append(Started(kernel, (x, y, z), stream, arguments))

        kernel = object.__new__(CompiledKernel)
        vars(kernel).update(src=source, name=source.name, run=run, _run=run, module="module")
        kernel.function, kernel.packed_metadata = "function", "metadata"
        kernel.metadata = types.SimpleNamespace(target=self._target)
        return kernel


def _route_as_on_a_gpu(monkeypatch, version):
    from kernel_loader.extensions.shared.triton import launch

    def rank_on_the_gpu(extensions, settings, machine, call):
        return rank(extensions, settings, machine, call and call._replace(device="cuda"))

    rank = routing.rank
    pretend(monkeypatch, machine(H100, packages={"triton": version}))
    monkeypatch.setattr(routing, "rank", rank_on_the_gpu)
    monkeypatch.setattr(TritonKernels, "devices", ("cuda", "cpu"))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # a CPU tensor's index
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(launch, "_facts", {-1: launch.GpuFacts("sm90", 132, 227 * 1024)}.get)
    monkeypatch.setattr(kept, "empty_strided_cuda", empty_strided_cpu)
    monkeypatch.setattr(waiting, "_is_host", lambda device: False)
    monkeypatch.setattr("kernel_loader.extensions.ops.norms._torch_fuses_rms_norm", lambda: True)
    monkeypatch.setattr(cudnn_choice, "_plans", Plans())
    cudnn_trial.passes.cache_clear()
    ops.forget()
