"""The signature and checks of `silu_and_mul`; see `rowwise.checks`."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.rowwise.checks import describe, matched

_NAMES = ("gate", "up")


def bind(gate: Tensor, up: Tensor) -> Bound:
    device, index, features = check_tensors(_NAMES, gate, up)
    gate, up = matched(_NAMES, gate, up, device)
    return describe(gate, device, index, features, {}), (gate, up), {}


CONTRACT = Contract("silu_and_mul", bind)
