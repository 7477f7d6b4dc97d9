"""The signature and checks of `add_rms_norm`; see `norms.checks`."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.norms.checks import norm_options
from kernel_loader.extensions.rowwise.checks import describe, matched

_NAMES = ("x", "residual", "weight?")


def bind(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Bound:
    device, index, features = check_tensors(_NAMES, x, residual, weight)
    x, residual = matched(_NAMES, x, residual, device)
    options = norm_options(x, weight, None, eps, 1e-6, features)
    return describe(x, device, index, features, options), (x, residual), options


CONTRACT = Contract("add_rms_norm", bind)
