"""Rotary position embedding."""

from kernel_loader.extensions.core.bases.npu import NpuExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class RotaryEmbeddingCpu(CpuExtension):
    name = "rotary_embedding_cpu"
    features = (
        "backward",
        "empty",
        "interleaved",
        "partial",
        "batched_tables",
        "mixed_dtypes",
        "table_grad",
    )


class RotaryEmbeddingNpu(NpuExtension):
    name = "rotary_embedding_npu"
    head_dims = range(1, 896)
    features = (
        *("backward", "subclass", "interleaved", "partial"),
        *("batched_tables", "mixed_dtypes", "table_grad"),
    )

    def _suits_older_chips(self, call: Call) -> bool:
        return call.limit("head_dims") == (128,) and not {"interleaved", "partial"} & set(
            call.features
        )


class RotaryEmbeddingTriton(TritonKernels):
    name = "rotary_embedding_triton"
    features = RotaryEmbeddingCpu.features
    _only_launches = True


ROTARY_EMBEDDING = Op(
    "rotary_embedding",
    [RotaryEmbeddingTriton, RotaryEmbeddingNpu, RotaryEmbeddingCpu],
    **family(__name__, dtype_of="x"),
)
OPS = (ROTARY_EMBEDDING,)
