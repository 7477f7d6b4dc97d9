"""Telling in one call whether tensors are laid out as earlier ones were. It keeps none of them."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from kernel_loader.extensions.core.modes import is_traced, is_unobserved, watcher
from kernel_loader.extensions.core.torch_private import (
    TensorGuards,
    dispatch_modes,
    functorch_active,
)


class Guard:
    """It compares types, dtypes, devices, shapes, strides, lazy negation and autocast.

    It refuses a tensor that is given twice, and must not be given a nested one: torch would abort.
    `growing` frees one dimension, and the strides, of the tensors at those places.
    """

    def __init__(self, tensors: Sequence[Tensor], growing: Mapping[int, int] | None = None) -> None:
        self._count = len(tensors)
        # The comparison alone, for a caller that tests the modes itself.
        self.check: Callable[..., bool] | None = None
        if not (TensorGuards and is_unobserved(tensors)) or watcher():
            return
        sizes: list[list[int | None]] | None = None
        strides: list[list[int | None]] | None = None
        if growing:
            sizes, strides = [[*t.shape] for t in tensors], [[*t.stride()] for t in tensors]
            for place, dim in growing.items():
                sizes[place][dim], strides[place] = None, [None] * tensors[place].dim()
        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        self.check = guards.check

    def passes(self, tensors: Sequence[object]) -> bool:
        """For parameters, with their gradients and states."""
        if is_traced() or dispatch_modes() or functorch_active() or watcher():
            return False
        return bool(self.check and len(tensors) == self._count and self.check(*tensors))
