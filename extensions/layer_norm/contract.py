"""The signature and checks of `layer_norm`; see `norms.checks`."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.norms.checks import norm_options
from kernel_loader.extensions.rowwise.checks import describe


def bind(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Bound:
    device, index, features = check_tensors(("x", "weight?", "bias?"), x, weight, bias)
    options = norm_options(x, weight, bias, eps, 1e-5, features)
    return describe(x, device, index, features, options), (x,), options


CONTRACT = Contract("layer_norm", bind)
