"""Activations on our ops. Each function returns None for a call that it would not treat alike."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader._dispatch.ops import call_if, kernel
from kernel_loader._patching.norms import is_in_row_order
from kernel_loader._patching.products import GELU, SILU, TANH_GELU
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside, layer_check
from kernel_loader.nn._torch_serves import is_too_small_to_train, torch_serves

QUICK_GELU, QUICK_FACTOR = -1, 1.702  # x * sigmoid(factor * x), which no product computes
_APPROXIMATE = {GELU: "none", TANH_GELU: "tanh"}
# For each activation that a gated op computes: that op, and its further arguments.
GATING: dict[int | None, tuple[str, ...]] = {
    SILU: ("silu_and_mul",),
    **{code: ("gelu_and_mul", approximate) for code, approximate in _APPROXIMATE.items()},
}
# torch's own SiLU and ReLU are as fast as ours.
LONE_OPS = {**dict.fromkeys(_APPROXIMATE, "gelu_and_mul"), QUICK_GELU: "silu_and_mul"}


def gated(code: int, gate: Any, up: Any) -> Any:
    op, *approximate = GATING[code]
    if is_too_small_to_train(gate, up) or torch_serves(op, gate):
        return None
    return call_if(op, _fits_gating, None, gate, up, *approximate)


def activated(code: int, x: Any, is_spelled_out: bool = False) -> Any:
    """For those of `LONE_OPS`. An accelerator has torch's fused GELU."""
    is_one_kernel = not is_spelled_out and type(x) is Tensor and not x.is_cpu
    if is_one_kernel or not _fits(x):
        return None
    if code == QUICK_GELU:
        if not x.is_cpu or x.dtype is not torch.float32:  # the factor would be rounded
            return None
        factor = x.new_full(x.shape[-1:], 1 / QUICK_FACTOR).expand_as(x)
        return kernel("silu_and_mul")(x * QUICK_FACTOR, factor)
    if x.is_cpu:
        return kernel("gelu_and_mul")(x, x.new_ones(x.shape[-1]).expand_as(x), _APPROXIMATE[code])
    if not is_spelled_out or autocast_dtype(x.device.type):  # which may widen the formula's result
        return None
    return F.gelu(x, approximate=_APPROXIMATE[code])


@layer_check
def _fits(x: Any) -> bool:
    if not (is_plain(x) and x.dtype in NARROW_DTYPES):
        return False
    return not x.is_cpu or (x.dim() > 0 and is_in_row_order(x))


@layer_check
def _fits_gating(_: None, gate: Any, up: Any, *approximate: str) -> bool:
    if not (is_plain(gate) and is_plain_beside(up, gate) and gate.dim()):
        return False
    return gate.dtype in NARROW_DTYPES and up.dtype is gate.dtype and up.shape == gate.shape
