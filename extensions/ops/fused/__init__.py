"""Several linear layers on one input, with the steps before and after them, in one call."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.products.libraries import BothProducts
from kernel_loader.extensions.shared.products.methods import LIBRARY, method_of

MOST_WEIGHTS = 3  # in one call


class FusedLinearCpu(BothProducts):
    name = "fused_linear_cpu"
    features = ("quantized",)


class FusedLinearTriton(TritonKernels):
    name = "fused_linear_triton"
    features = ("quantized",)
    _only_launches = True

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """cuBLAS has the float products of many rows, and a compiler fuses steps by itself."""
        is_torchs = call.size is None or method_of(call) == LIBRARY
        return is_torchs and "quantized" not in call.features


FUSED_LINEAR = Op(
    "fused_linear",
    [FusedLinearTriton, FusedLinearCpu],
    **family(__name__, autocast="lower", dtype_of="x"),
)
OPS = (FUSED_LINEAR,)
