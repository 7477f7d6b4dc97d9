"""Layers that carry a state from token to token: a short convolution, and two recurrences.

Features: packed; empty; prompt, for any call but a few tokens on a state; and odd_state, for a
convolution whose state is not as long as its weight.
"""

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.core.requirements import AMD_ARCHS, Gpu, Package
from kernel_loader.extensions.shared.cpu import CpuExtension

MOST_STEP_TOKENS = 32


class _Cpu(CpuExtension):
    features = ("prompt", "packed", "empty", "odd_state")


class _Triton(TritonKernels):
    features = ("odd_state",)
    _only_launches = True
    head_dims = range(1, 257)
    widths = range(1, 17)


class _Fla(BuiltinExtension):
    """flash-linear-attention. In float32 its products would round to TF32."""

    priority = 20
    devices = ("cuda",)
    dtypes = ("bfloat16", "float16")
    features = ("prompt", "packed", "backward")
    head_dims = range(1, 257)
    _module = "fla_adapter"
    _self_checked = True
    _requires = (
        Package("fla-core", at_least="0.6", module="fla"),
        Gpu(at_least=(8, 0), amd=AMD_ARCHS),
    )


class CausalConv1dCpu(_Cpu):
    name = "causal_conv1d_cpu"


class CausalConv1dTriton(_Triton):
    name = "causal_conv1d_triton"


class CausalConv1dFla(_Fla):
    name = "causal_conv1d_fla"


class GatedDeltaRuleCpu(_Cpu):
    name = "gated_delta_rule_cpu"


class GatedDeltaRuleTriton(_Triton):
    name = "gated_delta_rule_triton"


class GatedDeltaRuleFla(_Fla):
    name = "gated_delta_rule_fla"


class SelectiveScanCpu(_Cpu):
    name = "selective_scan_cpu"


class SelectiveScanTriton(_Triton):
    name = "selective_scan_triton"


class SelectiveScanFla(_Fla):
    name = "selective_scan_fla"


CAUSAL_CONV1D = Op(
    "causal_conv1d",
    [CausalConv1dTriton, CausalConv1dFla, CausalConv1dCpu],
    **family(__name__, autocast="lower", dtype_of="x"),
)
GATED_DELTA_RULE = Op(
    "gated_delta_rule",
    [GatedDeltaRuleTriton, GatedDeltaRuleFla, GatedDeltaRuleCpu],
    **family(__name__, dtype_of="v"),
)
SELECTIVE_SCAN = Op(
    "selective_scan",
    [SelectiveScanTriton, SelectiveScanFla, SelectiveScanCpu],
    **family(__name__, dtype_of="x"),
)
OPS = (CAUSAL_CONV1D, GATED_DELTA_RULE, SELECTIVE_SCAN)
