"""Which shapes are worth a cuDNN plan, each of which stalls the caller for about 70 ms.

A family of shapes, which differ only in batch and lengths, has a few free plans in the process.
Any other shape waits until the time that it would have saved its thread outweighs the stall.

A recomputation must meet the kernel of its forward pass. So under checkpointing, the first few
shapes get cuDNN at once, and the rest never. Nothing moves during a graph's capture.
"""

import collections
import threading
from collections.abc import Hashable

_PLAN_SECONDS = 0.07
_FREE_PLANS, _FREE_IF_RECOMPUTED = 3, 8
_REPEATS = 3  # calls, before a shape may have a free plan
_MOST_WAITING = 4096

Granted = dict[Hashable, list[int]]  # each shape with the order of kernels that allowed it


class _ThreadPlans(threading.local):
    def __init__(self) -> None:
        self.granted: Granted = {}
        self.calls: collections.Counter[Hashable] = collections.Counter()


class Plans:
    """torch keeps plans for each thread.

    A recomputation must meet the kernel of its forward pass, later and on another thread. So a
    call that may be recomputed has its shape settled at first sight, for all threads and for good.
    """

    def __init__(self) -> None:
        self._own = _ThreadPlans()
        self._for_all: Granted = {}
        self._spent: collections.Counter[Hashable] = collections.Counter()  # by family
        self._lengths: set[int] = set()

    def granted(self, recomputed: bool) -> Granted:
        return self._for_all if recomputed else self._own.granted

    def grows(self, queries: int, keys: int) -> bool:
        """Whether these are an earlier call's keys and the new tokens' own, as in decoding."""
        self._lengths.add(keys)
        return keys - queries in self._lengths

    def is_due(self, shape: Hashable, family: Hashable, saving: float, recomputed: bool) -> bool:
        """Count a call of a shape that has no plan. `saving` is in seconds."""
        if recomputed:
            return self._spent[family] < _FREE_IF_RECOMPUTED
        calls = self._own.calls
        if len(calls) >= _MOST_WAITING:
            calls.clear()
        calls[shape] += 1
        is_free = self._spent[family] < _FREE_PLANS and calls[shape] >= _REPEATS
        return is_free or calls[shape] * saving >= _PLAN_SECONDS

    def grant(self, shape: Hashable, family: Hashable, order: list[int], recomputed: bool) -> None:
        self.granted(recomputed)[shape] = order
        self._spent[family] += 1
        if self._spent[family] > _FREE_PLANS:  # or shapes that come in turn would all stall at once
            self._own.calls.clear()
