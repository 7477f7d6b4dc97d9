"""Norms over the last dimension: `layer_norm`, `rms_norm`, and `add_rms_norm` after a residual."""

from kernel_loader.extensions.core.bases.npu import NpuExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class NormCpu(CpuExtension):
    features = ("backward", "empty", "mixed_dtypes")


class LayerNormCpu(NormCpu):
    name = "layer_norm_cpu"


class RmsNormCpu(NormCpu):
    name = "rms_norm_cpu"


class AddRmsNormCpu(NormCpu):
    name = "add_rms_norm_cpu"


class RmsNormNpu(NpuExtension):
    name = "rms_norm_npu"
    features = ("backward", "subclass", "mixed_dtypes")

    def _suits_older_chips(self, call: Call) -> bool:
        return "mixed_dtypes" not in call.features


class NormTriton(TritonKernels):
    features = ("backward", "empty", "mixed_dtypes")
    _only_launches = True


class LayerNormTriton(NormTriton):
    name = "layer_norm_triton"

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """Ours is the faster, but with a gradient or few rows the host's time decides."""
        is_outrun = call.size == "large" and "backward" not in call.features
        return not (_reference_widens(call) or is_outrun)


class RmsNormTriton(NormTriton):
    name = "rms_norm_triton"

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """Without a gradient ours costs the host no more. A compiler fuses torch's."""
        is_outrun = call.size is not None and "backward" not in call.features
        return _torch_fuses_rms_norm() and not (_reference_widens(call) or is_outrun)


class AddRmsNormTriton(NormTriton):
    name = "add_rms_norm_triton"


def _reference_widens(call: Call) -> bool:
    """torch's kernels take one dtype."""
    return "mixed_dtypes" in call.features and call.dtype != "float32"


def _torch_fuses_rms_norm() -> bool:
    """This operator came with the CUDA kernel. The forward one is older, for Apple's GPUs."""
    import torch

    return hasattr(torch.ops.aten, "_fused_rms_norm_backward")


_SHARED = family(__name__, dtype_of="x")
LAYER_NORM = Op("layer_norm", [LayerNormTriton, LayerNormCpu], **_SHARED)
RMS_NORM = Op("rms_norm", [RmsNormTriton, RmsNormNpu, RmsNormCpu], **_SHARED)
ADD_RMS_NORM = Op("add_rms_norm", [AddRmsNormTriton, AddRmsNormCpu], **_SHARED)
OPS = (LAYER_NORM, RMS_NORM, ADD_RMS_NORM)
