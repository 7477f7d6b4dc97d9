"""Which shapes are worth a cuDNN plan, each of which stalls the caller for about 70 ms.

A family of shapes, which differ only in batch and lengths, has a few free plans for the first that
repeat. Any other shape waits until the time that it would have saved outweighs the stall.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable

import torch

from kernel_loader.extensions.core.torch_private import (
    backward_keeps_graph,
    has_saved_tensor_hooks,
    is_in_autograd_function,
    is_in_backward,
)

_PLAN_SECONDS = 0.07
_FREE_PLANS = 3
_REPEATS = 3  # calls, before a shape may have a free plan
_MOST_WAITING = 4096


def may_train() -> bool:
    """The same for a forward pass and its recomputation, if checkpointing hides gradients too."""
    return torch.is_grad_enabled() or is_in_autograd_function()


@dataclasses.dataclass
class _Waiting:
    calls: int = 0
    lost: float = 0.0
    recomputations_due: float = 0


class Plans:
    """Of the whole process, as torch's own cache of them is."""

    def __init__(self) -> None:
        self.granted: dict[Hashable, list[int]] = {}  # with the order of kernels that allowed it
        self._spent: collections.Counter[Hashable] = collections.Counter()  # by family
        self._waiting: collections.OrderedDict[Hashable, _Waiting] = collections.OrderedDict()
        self._lengths: collections.deque[int] = collections.deque(maxlen=16)

    def is_due(
        self, shape: Hashable, family: Hashable, queries: int, keys: int, saving: float
    ) -> bool:
        """Count a call of a shape that has no plan, and say whether it should get one now.

        `saving` is in seconds, for each plan that the call needs: a backward pass has its own.
        """
        grows = keys - queries in self._lengths  # so it will not come again after this step
        if keys not in self._lengths:
            self._lengths.append(keys)
        seen = self._waiting.get(shape)
        if seen is None:
            if len(self._waiting) >= _MOST_WAITING:
                self._waiting.popitem(last=False)
            seen = self._waiting[shape] = _Waiting()
        seen.calls += 1
        seen.lost += saving
        if is_in_backward():
            seen.recomputations_due -= not backward_keeps_graph()
            if seen.recomputations_due < 0:  # as under nested checkpoints: the count is lost
                seen.recomputations_due = math.inf
            return False
        is_free = self._spent[family] < _FREE_PLANS and seen.calls >= _REPEATS and not grows
        # A recomputation must meet the kernel of its forward pass, so none may be outstanding.
        due = (is_free or seen.lost >= _PLAN_SECONDS) and seen.recomputations_due == 0
        seen.recomputations_due += _may_be_recomputed()
        return due

    def grant(self, shape: Hashable, family: Hashable, order: list[int]) -> None:
        self.granted[shape] = order
        self._waiting.pop(shape, None)
        self._spent[family] += 1


def _may_be_recomputed() -> bool:
    """Checkpointing runs the forward pass in an autograd function, or under hooks."""
    if torch.is_grad_enabled():
        return has_saved_tensor_hooks()
    return is_in_autograd_function()
