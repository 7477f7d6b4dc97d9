"""A linear layer, and an embedding, whose weight is in one of GGUF's block formats."""

from collections.abc import Iterator
from typing import Any

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.shared.products.libraries import BlockProducts

_BELOW_ONEDNN = 20


class QuantizedLinearCpu(BlockProducts):
    features = ("backward",)
    _wrapper = "QuantizedProduct"

    def _priority_for(self, call: Call, machine: Machine) -> float:
        return _BELOW_ONEDNN if self._loses_to_onednn(call, machine) else self.priority


class QuantizedLinearOnednn(BuiltinExtension):
    """torch's own bfloat16 product, which has AMX where our build lacks it."""

    name = "quantized_linear_onednn"
    priority = 30
    devices = ("cpu",)
    dtypes = ("bfloat16",)
    features = ("backward",)

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if machine.has_matrix_units:
            yield from BlockProducts()._machine_refusals(machine)
        else:
            yield Refusal("the CPU has no AMX", no_hardware=True)

    def _implementation(self) -> Any:
        return self._import().UnpackedProduct(BlockProducts()._implementation())


class QuantizedEmbeddingCpu(BlockProducts):
    name = "quantized_embedding_cpu"
    dtypes = ("int64", "int32")
    features = ()
    _wrapper = "QuantizedRows"


class QuantizedLinearTriton(TritonKernels):
    name = "quantized_linear_triton"
    features = ("backward",)
    _only_launches = True


class QuantizedEmbeddingTriton(TritonKernels):
    name = "quantized_embedding_triton"
    dtypes = _interpreted_dtypes = ("int64", "int32")
    features = ()
    _only_launches = True


QUANTIZED_LINEAR = Op(
    "quantized_linear",
    [QuantizedLinearTriton, QuantizedLinearCpu, QuantizedLinearOnednn],
    **family(__name__, autocast="lower", dtype_of="x"),
)
QUANTIZED_EMBEDDING = Op(
    "quantized_embedding",
    [QuantizedEmbeddingTriton, QuantizedEmbeddingCpu],
    **family(__name__, contract=f"{__name__}.embedding", dtype_of="ids"),
)
OPS = (QUANTIZED_LINEAR, QUANTIZED_EMBEDDING)
