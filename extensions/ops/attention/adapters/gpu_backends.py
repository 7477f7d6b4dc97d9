"""The extensions of `flash_attention` for NVIDIA and AMD GPUs."""

from collections.abc import Iterator
from typing import Any

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, Function
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine, this_machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.core.requirements import Gpu, Package, release
from kernel_loader.extensions.ops.attention.adapters import dao_generations as dao
from kernel_loader.extensions.ops.attention.adapters import torch_limits

_HALF_DTYPES = ("bfloat16", "float16")
_BELOW_CUDNN, _BELOW_TRITON = 21, 12


class GpuAttention(BuiltinExtension):
    devices = ("cuda",)
    features: tuple[str, ...] = (
        *("causal", "window", "dropout", "packed", "padded"),
        *("gqa", "value_dim", "empty", "backward"),
    )
    _self_checked = True

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        declared = list(super()._call_refusals(call, machine))
        yield from declared or map(Refusal, self._limits(call, machine))

    def _limits(self, call: Call, machine: Machine) -> Iterator[str]:
        """Why it refuses a call that is within its declared limits."""
        yield from ()

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        if "padded" in call.features:
            yield "copies the real tokens into packed sequences, and the result back"


class _VendorAttention(GpuAttention):
    def _priority_for(self, call: Call, machine: Machine) -> float:
        """To pack a padded cache for a few queries costs twice what attending to it does."""
        copies_a_cache = "padded" in call.features and call.size == "decode"
        return _BELOW_TRITON if copies_a_cache else self.priority


def _too_many_sequences(call: Call) -> Iterator[str]:
    if "many_sequences" in call.limit("shapes"):
        yield "does not support more than 65,535 sequences"


class FlashAttentionTorchCudaExtension(_VendorAttention):
    """cuDNN, the flash kernel and the efficient one, which every CUDA build of torch holds."""

    name = "flash_attention_torch_cuda"
    priority = 22
    dtypes = ("float32", *_HALF_DTYPES)
    head_dims = range(1, 65537)
    features = (
        *("causal", "bool_mask", "float_mask", "window", "dropout", "packed", "padded"),
        *("sinks", "return_lse", "gqa", "value_dim", "backward"),
    )
    _module = "adapters.torch_cuda"
    _requires = (Gpu(at_least=(5, 0), below=(12, 2)),)

    def _limits(self, call: Call, machine: Machine) -> Iterator[str]:
        return torch_limits.refusals(call, machine)

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        self._implementation()
        yield from self._import().notes(*args, **options)
        yield from super()._notes(call, *args, **options)

    def _implementation(self) -> Function:
        function: Function = self._import().attention_for(this_machine())
        return function


class FlashAttentionDaoCudaExtension(_VendorAttention):
    name = "flash_attention_dao_cuda"
    priority = 70
    dtypes = _HALF_DTYPES
    head_dims = range(1, 257)
    features = (*GpuAttention.features, "softcap", "alibi", "sinks", "return_lse")
    _module = "adapters.dao"
    _requires = (dao.AnyGeneration(), dao.FA2.gpu)

    def _limits(self, call: Call, machine: Machine) -> Iterator[str]:
        yield from _too_many_sequences(call)
        verdicts = dao.judge(call, machine)
        if all(verdicts.values()):
            for reasons in verdicts.values():
                yield from reasons

    def _priority_for(self, call: Call, machine: Machine) -> float:
        if self._generation(call, machine) is dao.FA2 and torch_limits.suits_cudnn(call, machine):
            return _BELOW_CUDNN
        return super()._priority_for(call, machine)

    @staticmethod
    def _generation(call: Call, machine: Machine) -> dao.Generation | None:
        return next((g for g, reasons in dao.judge(call, machine).items() if not reasons), None)

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        yield f"through {self._generation(call, this_machine())}"
        yield from super()._notes(call, *args, **options)

    def _implementation(self) -> Function:
        function: Function = self._import().attention_for(this_machine())
        return function


class FlashAttentionXformersCudaExtension(_VendorAttention):
    """It has three kernels: flash and CUTLASS on NVIDIA, and Composable Kernel on AMD."""

    name = "flash_attention_xformers_cuda"
    priority = 50
    dtypes = ("float32", *_HALF_DTYPES)
    head_dims = range(1, 513)
    _module = "adapters.xformers"
    _requires = (
        Package("xformers", at_least="0.0.29"),
        Gpu(at_least=(6, 0), amd=("gfx90a", "gfx942", "gfx950")),
    )

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        yield from super()._machine_refusals(machine)
        version = machine.package_version("xformers")
        names = (f"mslk{end}" for end in ("", "-cuda", "-rocm", "-cuda-nightly", "-rocm-nightly"))
        has_mslk = any(any(release(machine.package_version(name) or "")) for name in names)
        if version and release(version) >= (0, 0, 36) and not has_mslk:
            yield Refusal(
                f"xformers {version} takes its attention from mslk, which is missing or is the "
                "empty 0.0.0",
                "install mslk from PyTorch's package index",
            )

    def _limits(self, call: Call, machine: Machine) -> Iterator[str]:
        has, gpu, widest = set(call.features), dao.gpu_of(call, machine), dao.widest_head(call)
        yield from _too_many_sequences(call)
        if call.size is None:
            yield f"does not support {dao.TRACING}"
        if "window" in has and "causal" not in has:
            yield "does not support a window without causal"
        if dao.lacks_dropout_backward(call, gpu):
            yield f"does not support backward with dropout above head size 192 on {gpu}"
        trains_window = {"window", "backward"} <= has
        if gpu.capability is None:
            if call.dtype == "float32":
                yield "does not support float32 on ROCm"
            version = machine.package_version("xformers") or ""
            if widest > 256 and release(version) < (0, 0, 30):
                yield f"does not support head size {widest} on ROCm before 0.0.30 (found {version})"
            if "deterministic" in has:
                yield "does not support deterministic mode on ROCm, where it ignores the mode"
            if "backward" in has and widest > 256:
                yield "does not support backward above head size 256 on ROCm"
            if trains_window and has & {"packed", "padded"}:
                yield "does not support backward with a window over sequences on ROCm"
            return
        if call.dtype == "bfloat16" and gpu.capability < (8, 0):
            yield f"does not support bfloat16 on {gpu}"
        flash = gpu.capability >= (8, 0) and call.dtype != "float32" and widest <= 256
        needs_flash = trains_window or gpu.capability > (9, 0)
        # After a flash forward, only the flash backward can read a packed lse or replay dropout.
        stays_on_flash = flash and bool(has & {"packed", "padded", "dropout"})
        if "deterministic" in has and (needs_flash or stays_on_flash):
            yield "does not support deterministic mode where it needs its flash kernel's backward"
        if needs_flash and (not flash or "value_dim" in has):
            what = "backward with a window" if trains_window else str(gpu)
            yield f"{what} needs its flash kernel: sm80, a half dtype and D = Dv up to 256"

    def _priority_for(self, call: Call, machine: Machine) -> float:
        """Just below SDPA where that can fuse grouped heads without the copies made here."""
        plain = not {"window", "packed", "padded"} & set(call.features)
        if plain and self._repeats_heads(call):
            return 18
        if torch_limits.suits_cudnn(call, machine):
            return _BELOW_CUDNN
        return super()._priority_for(call, machine)

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        if self._repeats_heads(call):
            yield "copies k and v for each query head"
        yield from super()._notes(call, *args, **options)

    def _implementation(self) -> Function:
        function: Function = self._import().load_attention()
        return function

    @staticmethod
    def _repeats_heads(call: Call) -> bool:
        return "gqa" in call.features and bool({"backward", "dropout"} & set(call.features))
