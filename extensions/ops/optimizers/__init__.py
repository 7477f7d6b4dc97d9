"""One step of Adam, SGD or LAMB, in place, and the norm of many tensors taken as one vector."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class StepCpu(CpuExtension):
    features = ("device_settings",)
    _wrapper = "Step"


class AdamStepCpu(StepCpu):
    name = "adam_step_cpu"


class SgdStepCpu(StepCpu):
    name = "sgd_step_cpu"


class LambStepCpu(StepCpu):
    name = "lamb_step_cpu"


class GradNormCpu(CpuExtension):
    name = "grad_norm_cpu"
    features = ()
    _wrapper = "GradNorm"


class StepTriton(TritonKernels):
    features = ("device_settings",)

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """torch's takes one dtype, and would write to gradients that it unscales."""
        needs_copies = {"masters", "grad_scale", "device_grad_scale"}.intersection(call.options)
        return not needs_copies and {*call.limit("list_dtypes")} == {call.dtype}


class AdamStepTriton(StepTriton):
    name = "adam_step_triton"


class SgdStepTriton(StepTriton):
    name = "sgd_step_triton"


class LambStepTriton(StepTriton):
    name = "lamb_step_triton"

    def _torch_has_a_kernel(self, call: Call) -> bool:
        return False


class GradNormTriton(TritonKernels):
    name = "grad_norm_triton"
    features = ()

    def _torch_has_a_kernel(self, call: Call) -> bool:
        return True


_SHARED = family(__name__, differentiable=False)
ADAM_STEP = Op("adam_step", [AdamStepTriton, AdamStepCpu], dtype_of="params", **_SHARED)
SGD_STEP = Op("sgd_step", [SgdStepTriton, SgdStepCpu], dtype_of="params", **_SHARED)
LAMB_STEP = Op("lamb_step", [LambStepTriton, LambStepCpu], dtype_of="params", **_SHARED)
GRAD_NORM = Op("grad_norm", [GradNormTriton, GradNormCpu], dtype_of="grads", **_SHARED)
OPS = (ADAM_STEP, SGD_STEP, LAMB_STEP, GRAD_NORM)
