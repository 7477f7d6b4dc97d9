"""`torch.nn.MultiheadAttention` with its input matrices in layers, which can be quantized."""

from typing import Any

import torch
from torch.nn import Linear, MultiheadAttention

from kernel_loader._stored import stored
from kernel_loader.nn._subclasses import subclass_on

PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")


def _weight_of(name: str) -> Any:
    return property(lambda self: self._modules[name].weight if name in self._modules else None)


@stored
class ProjectedAttention(MultiheadAttention):
    """Each of torch's `NAME_weight` is the weight of a child `NAME`, which has no bias."""

    _float_class: type = MultiheadAttention
    in_proj_weight, q_proj_weight, k_proj_weight, v_proj_weight = map(_weight_of, PROJECTIONS)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in PROJECTIONS:
            if f"{prefix}{name}_weight" in state_dict:
                state_dict[f"{prefix}{name}.weight"] = state_dict.pop(f"{prefix}{name}_weight")
        super()._load_from_state_dict(state_dict, prefix, *args)


def projections_of(attention: MultiheadAttention) -> dict[str, Linear]:
    """New float layers on its matrices. It does not change."""
    layers = {}
    for name in PROJECTIONS:
        if (weight := attention._parameters.get(f"{name}_weight")) is not None:
            with torch.device("meta"):
                layers[name] = Linear(weight.shape[1], weight.shape[0], bias=False)
            layers[name].train(attention.training)._parameters["weight"] = weight
    return layers


def hold_projections(attention: Any, layers: dict[str, Linear]) -> None:
    stock: Any = type(attention)
    is_torchs = stock is MultiheadAttention
    attention.__class__ = (
        ProjectedAttention if is_torchs else subclass_on(ProjectedAttention, stock)
    )
    for name in PROJECTIONS:
        attention._parameters.pop(f"{name}_weight", None)
    attention._modules = {**layers, **attention._modules}


def drop_projections(attention: Any) -> None:
    """Undoes `hold_projections`, once the layers are in floats."""
    weights = {f"{name}_weight": getattr(attention, f"{name}_weight") for name in PROJECTIONS}
    attention.__class__ = attention._float_class
    attention._parameters = {**weights, **attention._parameters}
    attention._modules = {n: m for n, m in attention._modules.items() if n not in PROJECTIONS}
