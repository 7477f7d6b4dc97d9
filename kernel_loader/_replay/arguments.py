"""A call as replay sees it: tensors, and a key that says all else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._replay.tape import NotReplayableError

CONSTANT_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
_OWN_KEYS = CONSTANT_TYPES - {float}
_MOST_ITEMS = 256
_CPU = torch.device("cpu")


class Pass:
    """A call that changes nothing. A library's adapter may derive one that has a state."""

    states = 0  # how many of the first tensors it may write. Writing twice must do no harm,
    once: Sequence[Tensor] = ()  # but for these parts of them, which the call writes in place too
    rehearse: Callable[[], Any] | None = None  # what to record, if not the call itself

    def __init__(self, call: Callable[[], Any], arguments: Any) -> None:
        """Raises `NotReplayableError`."""
        self.call, self._arguments = call, arguments
        self.tensors: list[Tensor] = []
        self.key = key_of(arguments, self.tensors)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device if self.tensors else _CPU

    def has_same_arguments(self) -> bool:
        """Whether the call left its lists and dictionaries as they were."""
        tensors: list[Tensor] = []
        is_alike = key_of(self._arguments, tensors) == self.key
        return is_alike and [*map(id, tensors)] == [*map(id, self.tensors)]

    def trimmed(self, recorded: Any) -> Any:
        """A tape's result, without the padding that `tensors` have."""
        return recorded

    def as_recorded(self, result: Any) -> Any:
        """What a tape would return for the call's result."""
        return result

    def finish(self, recorded: Any) -> Any:
        """The reverse."""
        return recorded


def key_of(value: Any, tensors: list[Tensor]) -> Any:
    """`tensors` gains each that it lacks."""
    kind = type(value)
    if kind is float:
        return kind, repr(value)  # for the two zeros, and NaN
    if kind in CONSTANT_TYPES:
        return kind, value
    if kind is Tensor and value.layout is torch.strided and not value.is_nested:
        for place, known in enumerate(tensors):
            if known is value:
                return place
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if kind in (tuple, list) and len(value) <= _MOST_ITEMS:
        return kind, *[key_of(item, tensors) for item in value]
    if kind is dict and len(value) <= _MOST_ITEMS:
        keys = [  # most keywords are constants, which then need no call
            (type(item), item) if type(item) in _OWN_KEYS else key_of(item, tensors)
            for item in value.values()
        ]
        return kind, *value, *keys
    what = "a tensor that is not a plain one" if isinstance(value, Tensor) else None
    raise NotReplayableError(f"it is given {what or f'a {kind.__name__}'}")
