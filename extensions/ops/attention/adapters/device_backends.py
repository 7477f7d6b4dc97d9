"""The extensions of `flash_attention` that go through torch or one of its device plugins."""

import functools
from collections.abc import Iterator
from typing import Any

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.npu import NpuExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.core.requirements import Accelerator, Package

# What any kernel that takes a mask and a bias can be brought to do.
_THROUGH_A_MASK = (
    *("causal", "bool_mask", "float_mask", "window", "alibi", "packed", "padded"),
    *("gqa", "value_dim", "empty", "backward", "subclass"),
)
_UNFUSED_ON_GPUS = ("window", "alibi", "packed", "padded")
_FUSED_ON_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_BELOW_TRITON = 10


class _Adapter(BuiltinExtension):
    _self_checked = True

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        try:
            yield from self._import().notes(*args, **options)
        except Exception as error:  # `explain` is what one turns to when something is broken
            yield f"could not be asked for details: {type(error).__name__}: {error}"


class FlashAttentionSdpa(_Adapter):
    """torch's own attention, on any device."""

    name = "flash_attention_sdpa"
    priority = 20
    features = (*_THROUGH_A_MASK, "dropout", "mask_grad", "alibi_grad")
    _module = "adapters.sdpa"
    _trusted_on = ("cpu",)
    _plain_torch = True

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        yield from super()._call_refusals(call, machine)
        if call.device == "mps" and "dropout" in call.features:
            yield Refusal("torch's attention has no dropout on MPS")

    def _priority_for(self, call: Call, machine: Machine) -> float:
        if call.device != "cuda":
            return self.priority
        # On AMD, torch's flash and efficient attention are the same kernels: both apply or neither.
        device = machine.device(call.device, call.device_index)
        has_kernels = device is None or device.arch is None or device.arch in _FUSED_ON_AMD
        fused = has_kernels and not any(feature in _UNFUSED_ON_GPUS for feature in call.features)
        return self.priority if fused else _BELOW_TRITON


class FlashAttentionNpuExtension(NpuExtension, _Adapter):
    """torch_npu's fused attention, on Ascend devices."""

    name = "flash_attention_npu"
    head_dims = range(1, 769)
    features = (*_THROUGH_A_MASK, "dropout")
    _module = "adapters.npu"

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        yield from super()._call_refusals(call, machine)
        if call.device == "npu" and call.size is None:
            yield Refusal("does not support torch.compile")


class FlashAttentionXlaExtension(_Adapter):
    """torch_xla's Pallas kernel, on TPUs.

    Under SPMD, `partition_spec` names the mesh axes of (batch, heads, length, head size), in
    torch_xla's order; the last two must be None. `mesh` is for when there is no global mesh.
    """

    name = "flash_attention_xla"
    priority = 60
    devices = ("xla",)
    dtypes = ("float32", "bfloat16")
    features = (*_THROUGH_A_MASK, "mask_grad")
    partition_spec: tuple[Any, ...] | None = None
    mesh: Any = None
    _module = "adapters.xla"
    _requires = (
        Package("torch_xla", "2.7", module="torch_xla", fix="pip install -U 'torch_xla[pallas]'"),
        Accelerator("xla", "a TPU", archs=("TPU",)),
    )

    def __init__(self, *, partition_spec: tuple[Any, ...] | None = None, mesh: Any = None) -> None:
        super().__init__()
        if partition_spec is not None:
            self.partition_spec = _checked_spec(partition_spec)
        if mesh is not None:
            self.mesh = mesh

    def _implementation(self) -> Any:
        if self.partition_spec is None:
            return super()._implementation()
        spec = _checked_spec(self.partition_spec)
        return functools.partial(super()._implementation(), partition_spec=spec, mesh=self.mesh)


def _checked_spec(spec: Any) -> tuple[Any, ...]:
    """torch_xla passes the spec through `eval`, so only plain values may reach it."""
    if not isinstance(spec, (tuple, list)):
        raise TypeError(f"partition_spec must be a tuple, not {type(spec).__name__}")
    for entry in spec:
        names = entry if type(entry) is tuple else (entry,)
        if entry is not None and not all(type(name) in (str, int) for name in names):
            raise TypeError(
                f"partition_spec holds {entry!r}; each entry must be an axis name, an axis number, "
                "a tuple of those, or None"
            )
    if tuple(spec[2:]) != (None, None):
        raise ValueError(
            f"partition_spec is {tuple(spec)}; it must be (batch, heads, None, None), "
            "because each device needs whole sequences and whole heads"
        )
    return tuple(spec)
