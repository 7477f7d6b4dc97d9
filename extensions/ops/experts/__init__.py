"""A mixture of experts: `moe_route` chooses them, `moe_dispatch` sorts the tokens by them,
`grouped_linear` multiplies each expert's rows, and `moe_combine` sums those back."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.extensions.shared.products.libraries import BothProducts
from kernel_loader.extensions.shared.products.methods import MANY_ROWS, method_of


class MoeRouteCpu(CpuExtension):
    name = "moe_route_cpu"
    features = ("backward",)


class MoeDispatchCpu(CpuExtension):
    name = "moe_dispatch_cpu"
    features = ("backward",)
    _wrapper = "Dispatch"


class MoeCombineCpu(CpuExtension):
    name = "moe_combine_cpu"
    features = ("backward",)
    _wrapper = "Combine"


class GroupedLinearCpu(BothProducts):
    name = "grouped_linear_cpu"
    features = ("backward", "quantized")


class GroupedLinearTriton(TritonKernels):
    name = "grouped_linear_triton"
    features = ("backward", "quantized")
    _only_launches = True

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """With floats, cuBLAS is worth the reference's wait in training, and for many rows."""
        is_large = "backward" in call.features or method_of(call) == MANY_ROWS
        is_large |= call.dtype == "float32" and call.size not in ("small", None)
        return is_large and "quantized" not in call.features


class MoeDispatchTriton(TritonKernels):
    name = "moe_dispatch_triton"
    features = ("backward",)


class MoeCombineTriton(TritonKernels):
    name = "moe_combine_triton"
    features = ("backward",)


MOE_DISPATCH = Op(
    "moe_dispatch", [MoeDispatchTriton, MoeDispatchCpu], **family(__name__, dtype_of="x")
)
MOE_COMBINE = Op(
    "moe_combine", [MoeCombineTriton, MoeCombineCpu], **family(__name__, dtype_of="rows")
)
GROUPED_LINEAR = Op(
    "grouped_linear",
    [GroupedLinearTriton, GroupedLinearCpu],
    **family(f"{__name__}.grouped", dtype_of="x"),
)
_ROUTE = {"contract": f"{__name__}.route", "samples": f"{__name__}.route_samples"}
MOE_ROUTE = Op("moe_route", [MoeRouteCpu], **family(__name__, **_ROUTE, dtype_of="logits"))
OPS = (MOE_ROUTE, MOE_DISPATCH, MOE_COMBINE, GROUPED_LINEAR)
