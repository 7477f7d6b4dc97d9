"""The signature and checks of `rms_norm`; see `norms.checks`."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.norms.checks import norm_options
from kernel_loader.extensions.rowwise.checks import describe


def bind(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Bound:
    device, index, features = check_tensors(("x", "weight?"), x, weight)
    options = norm_options(x, weight, None, eps, 1e-6, features)
    return describe(x, device, index, features, options), (x,), options


CONTRACT = Contract("rms_norm", bind)
