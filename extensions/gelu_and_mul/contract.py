"""The signature and checks of `gelu_and_mul`; see `rowwise.checks`. Feature: tanh."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.rowwise.checks import describe, matched

_NAMES = ("gate", "up")


def bind(gate: Tensor, up: Tensor, approximate: str = "none") -> Bound:
    device, index, features = check_tensors(_NAMES, gate, up)
    gate, up = matched(_NAMES, gate, up, device)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    options = {}
    if approximate == "tanh":
        options["approximate"] = approximate
        features.append("tanh")
    return describe(gate, device, index, features, options), (gate, up), options


CONTRACT = Contract("gelu_and_mul", bind)
