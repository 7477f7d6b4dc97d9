"""ColossalAI's loaders that return something like a compiled module."""

from typing import Any, ClassVar

from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.registry import instantiate
from kernel_loader.compat.colossalai import _cpu_adam
from kernel_loader.compat.colossalai._adapter import Adapter
from kernel_loader.compat.colossalai._inference import InferenceOps
from kernel_loader.compat.colossalai._layer_norm import LayerNorm
from kernel_loader.compat.colossalai._moe import Moe
from kernel_loader.compat.colossalai._optimizers import FusedOptimizer
from kernel_loader.compat.colossalai._softmax import (
    ScaledMaskedSoftmax,
    ScaledUpperTriangleMaskedSoftmax,
)
from kernel_loader.extensions.core.bases.extension import _Extension

Registry = list[type[_Extension]]


class _AdapterExtension(_Extension):
    priority = 0  # so that an added extension outranks it
    _module: type[Adapter]
    _stands_for: tuple[str, ...]  # the names of ColossalAI's extensions

    def load(self) -> Adapter:
        return self._module()


class CpuAdamAdapter(_AdapterExtension):
    name = "cpu_adam_kernel_loader"
    _module, _stands_for = _cpu_adam.CpuAdam, ("cpu_adam_x86", "cpu_adam_arm")


class LayerNormAdapter(_AdapterExtension):
    name = "layernorm_kernel_loader"
    _module, _stands_for = LayerNorm, ("layernorm_cuda",)


class FusedOptimizerAdapter(_AdapterExtension):
    name = "fused_optim_kernel_loader"
    _module, _stands_for = FusedOptimizer, ("fused_optim_cuda",)


class MoeAdapter(_AdapterExtension):
    name = "moe_kernel_loader"
    _module, _stands_for = Moe, ("moe_cuda",)


class ScaledMaskedSoftmaxAdapter(_AdapterExtension):
    name = "scaled_masked_softmax_kernel_loader"
    _module, _stands_for = ScaledMaskedSoftmax, ("scaled_masked_softmax_cuda",)


class UpperTriangleSoftmaxAdapter(_AdapterExtension):
    name = "scaled_upper_triangle_masked_softmax_kernel_loader"
    _module = ScaledUpperTriangleMaskedSoftmax
    _stands_for = ("scaled_upper_triangle_masked_softmax_cuda",)


class InferenceOpsAdapter(_AdapterExtension):
    name = "inference_ops_kernel_loader"
    _module, _stands_for = InferenceOps, ("inference_ops_cuda",)


class _ModuleLoader(KernelLoader):
    def load(self, ext_name: str | None = None) -> Any:
        """The best of `REGISTRY`, or one by name. ColossalAI's own names give the adapter."""
        stand_ins = [kind for kind in self.REGISTRY if ext_name in getattr(kind, "_stands_for", ())]
        if stand_ins and ext_name not in [instantiate(kind).name for kind in self.REGISTRY]:
            ext_name = stand_ins[0].name
        loaded = super().load(ext_name)
        if isinstance(loaded, Adapter) and self._given != KernelLoader._given:
            return type(loaded)(KernelLoader(*self._given))
        return loaded


class CPUAdamLoader(_ModuleLoader):
    """`load()` returns an object with `CPUAdamOptimizer`."""

    REGISTRY: ClassVar[Registry] = [CpuAdamAdapter]


class LayerNormLoader(_ModuleLoader):
    """`load()` returns an object with `forward_affine` and `backward_affine`."""

    REGISTRY: ClassVar[Registry] = [LayerNormAdapter]


class FusedOptimizerLoader(_ModuleLoader):
    """`load()` returns an object with the five `multi_tensor_*` functions."""

    REGISTRY: ClassVar[Registry] = [FusedOptimizerAdapter]


class MoeLoader(_ModuleLoader):
    """`load()` returns an object with `cumsum_sub_one`, and dispatch and combine both ways."""

    REGISTRY: ClassVar[Registry] = [MoeAdapter]


class ScaledMaskedSoftmaxLoader(_ModuleLoader):
    """`load()` returns an object with `forward`, `backward` and `get_batch_per_block`."""

    REGISTRY: ClassVar[Registry] = [ScaledMaskedSoftmaxAdapter]


class ScaledUpperTriangleMaskedSoftmaxLoader(_ModuleLoader):
    """`load()` returns an object with `forward` and `backward`."""

    REGISTRY: ClassVar[Registry] = [UpperTriangleSoftmaxAdapter]


class InferenceOpsLoader(_ModuleLoader):
    """`load()` returns an object with the functions of ColossalAI's inference engine."""

    REGISTRY: ClassVar[Registry] = [InferenceOpsAdapter]
