"""The activations that a product's kernel can apply as it stores its sums."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

Activation = Literal["relu", "silu", "gelu", "gelu_tanh"]

ACTIVATION_CODES = {name: code for code, name in enumerate((None, *get_args(Activation)))}
ACTIVATION_NAMES: dict[int | None, str | None] = {c: name for name, c in ACTIVATION_CODES.items()}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
