"""A linear layer, and an embedding, whose weight is in one of GGUF's block formats."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.products.libraries import BlockProducts


class QuantizedLinearCpu(BlockProducts):
    features = ("backward",)
    _wrapper = "QuantizedProduct"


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
    [QuantizedLinearTriton, QuantizedLinearCpu],
    **family(__name__, autocast="lower", dtype_of="x"),
)
QUANTIZED_EMBEDDING = Op(
    "quantized_embedding",
    [QuantizedEmbeddingTriton, QuantizedEmbeddingCpu],
    **family(__name__, contract=f"{__name__}.embedding", dtype_of="ids"),
)
OPS = (QUANTIZED_LINEAR, QUANTIZED_EMBEDDING)
