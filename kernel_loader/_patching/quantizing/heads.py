"""A language model's head, whose errors go straight into the logits.

Its last norm may make a few inputs many times larger than the rest. In GPT-2, the rounding of
their columns would be nine tenths of the whole model's error.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

_NAMES = re.compile(r"(^|\.)(lm_head|embed_out)$")
_LARGE, _LARGEST = 4, 100  # over the median


class Norm(NamedTuple):
    key: str  # of its weight
    weight: Tensor


def is_named_as_head(name: str) -> bool:
    return bool(_NAMES.search(name))


def last_norm(modules: Mapping[str, Module], width: int) -> Norm | None:
    """A wrong guess costs little, since it only steers the choice among scales that all fit."""
    for name, layer in reversed([*modules.items()]):
        weight = layer._parameters.get("weight")
        is_norm = "norm" in type(layer).__name__.lower()
        if is_norm and type(weight) is Parameter and weight.shape == (width,):
            return Norm(f"{name}.weight", weight)
    return None


def emphasis_from(norm_weight: Tensor) -> Tensor | None:
    """For `encode`; None if no input stands out."""
    if norm_weight.is_meta:
        return None
    sizes = norm_weight.detach().float().abs()
    sizes = sizes / sizes.median()
    is_large = (sizes > _LARGE) & sizes.isfinite()
    return torch.where(is_large, sizes.clamp(max=_LARGEST) ** 2, 1) if is_large.any() else None
