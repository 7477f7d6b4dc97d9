"""A group's parameters, sorted into calls of an op; and the same sorting for the next step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from kernel_loader._dispatch.guard import Guard
from kernel_loader.optim._repeats import Lists, Repeats
from kernel_loader.optim._state import State

COUNTS = "device_steps"  # the name of their list, wherever they are


class Kind(NamedTuple):
    """Parameters that one call of the op can take."""

    places: list[int]  # in the group
    roles: dict[str, str]  # each key of their states, and the op's name for its list
    counts_there: bool  # their step counts are on the device
    calls: Repeats


class Share(NamedTuple):
    """The tensors of one kind, in this step."""

    kind: Kind
    lists: Lists
    step: int | None  # None if the counts are on the device. SGD's is 1 at first, and then 2
    new_states: list[tuple[Tensor, State]]  # which the optimizer does not hold yet


class Plan:
    """How a group was sorted, in a step that added no state and left nothing to torch."""

    def __init__(self, params: list[Tensor], shares: list[Share], outline: object, stays: bool):
        """`outline` holds the settings that the sorting read. `stays` is `keeps_settings`."""
        self.stays, self._outline = stays, (len(params), outline)
        self._idle = [place for place, param in enumerate(params) if param.grad is None]
        self._kinds = [share.kind for share in shares]
        self._guard = Guard(_tensors_of([share.lists for share in shares]))

    def shares(
        self, params: list[Tensor], states: Mapping[Tensor, State], outline: object
    ) -> list[Share]:
        """Of the present tensors. There are none if anything differs that the checks read."""
        if (len(params), outline) != self._outline:
            return []
        if any([params[place].grad is not None for place in self._idle]):
            return []
        gathered = []
        for places, roles, *_ in self._kinds:
            own = params if len(places) == len(params) else [params[place] for place in places]
            own_states = [states.get(param) or {} for param in own] if roles else []
            gathered.append(lists_of(own, own_states, roles))
        if not self._guard.passes(_tensors_of(gathered)):
            return []
        shares = []
        for kind, lists in zip(self._kinds, gathered, strict=True):
            step = None if kind.counts_there else 2
            if COUNTS in lists and not kind.counts_there:
                count, *unequal = set(map(Tensor.item, lists[COUNTS]))
                if unequal:
                    return []
                step = int(count) + 1
            shares.append(Share(kind, lists, step, []))
        return shares


def lists_of(params: list[Tensor], states: list[State], roles: dict[str, str]) -> Lists:
    """What a parameter lacks is None, which no guard passes."""
    lists: dict[str, list[Any]] = {"params": params, "grads": [param.grad for param in params]}
    for key, role in roles.items():
        lists[role] = [state.get(key) for state in states]
    return lists


def _tensors_of(gathered: list[Lists]) -> list[Tensor]:
    tensors = []
    for lists in gathered:
        for each in lists.values():
            tensors += each
    return tensors
