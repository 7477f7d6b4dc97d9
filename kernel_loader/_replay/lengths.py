"""The tape for a new length, worked out from the tapes of shorter and longer ones.

Tapes of one pass at several lengths differ only in whole numbers: sizes, strides and offsets. Each
is a polynomial in the length. A branch on the length shows as other steps, and nothing is derived
across it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from math import prod
from typing import Any

from kernel_loader._replay.tape import MADE, Tape, TorchStep, View

# A line takes two points and a parabola three. One more confirms it.
_COUNTS = (3, 4)


class _UnlikeError(Exception):
    """The values follow no such rule."""


def derived_tape(key: Any, recorded: Mapping[Any, Tape]) -> Tape | None:
    """None unless enough of the recorded calls lie around this one, and agree."""
    lines = defaultdict[tuple[int, ...], dict[int, Any]](dict)  # by which numbers differ
    own = [*_leaves(key)]
    for other in recorded:
        theirs = [*_leaves(other)]
        places = (*(i for i, (a, b) in enumerate(zip(own, theirs, strict=False)) if a != b),)
        if places and all(type(own[i]) is type(theirs[i]) is int for i in places):
            lines[places][theirs[places[0]] - own[places[0]]] = other
    for line in lines.values():
        for distances in _neighbours([*line]):
            keys, number = [line[each] for each in distances], _interpolation(distances)
            try:
                if _merged(keys, number) == key:
                    tape: Tape = _merged([recorded[each] for each in keys], number)
                    if _stays_in_bounds(tape):
                        return tape
            except _UnlikeError:
                continue
    return None


def _neighbours(distances: list[int]) -> Iterator[tuple[int, ...]]:
    """Runs of consecutive lengths that have the new one between them."""
    distances.sort()
    for count in _COUNTS:
        for run in zip(*(distances[i:] for i in range(count)), strict=False):
            if run[0] < 0 < run[-1]:
                yield run


def _interpolation(distances: Sequence[int]) -> Callable[[tuple[int, ...]], int]:
    """From a number's values at these distances to its value here."""
    weights = [
        [prod(Fraction(other, other - own) for other in some if other != own) for own in some]
        for some in (distances[1:], distances[:-1])
    ]
    known: dict[tuple[int, ...], int] = {}

    def number(values: tuple[int, ...]) -> int:
        if values not in known:
            # These agree only if one polynomial passes through all the points.
            first, second = (
                sum(weight * value for weight, value in zip(each, some, strict=True))
                for each, some in zip(weights, (values[1:], values[:-1]), strict=True)
            )
            if first != second or first != int(first):
                raise _UnlikeError
            known[values] = int(first)
        return known[values]

    return number


def _merged(values: Sequence[Any], number: Callable[[tuple[int, ...]], int]) -> Any:
    first, kind = values[0], type(values[0])
    if values.count(first) == len(values):
        return first
    if any(type(value) is not kind for value in values):
        raise _UnlikeError
    if kind is int:
        return number((*values,))
    if kind is dict and all(value.keys() == first.keys() for value in values):
        return {name: _merged([value[name] for value in values], number) for name in first}
    if not isinstance(first, (tuple, list)) or len({*map(len, values)}) > 1:
        raise _UnlikeError
    items = [_merged(each, number) for each in zip(*values, strict=True)]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _stays_in_bounds(tape: Tape) -> bool:
    """Native steps trust their views."""
    ends = [_end(buffer.whole) for buffer in tape.buffers]
    if any(b.kind == MADE and end > b.nbytes for b, end in zip(tape.buffers, ends, strict=True)):
        return False
    parts = ((*s.args, *s.kwargs.values()) if type(s) is TorchStep else s[1] for s in tape.steps)
    return all(
        min(view.offset, 0, *view.size, *view.stride) == 0 and _end(view) <= ends[view.buffer]
        for view in _leaves((*itertools.chain(*parts), *tape.outputs))
        if type(view) is View
    )


def _end(view: View) -> int:
    last = sum((size - 1) * stride for size, stride in zip(view.size, view.stride, strict=True))
    return 0 if 0 in view.size else view.offset + (last + 1) * view.dtype.itemsize


def _leaves(value: Any) -> Iterator[Any]:
    for item in value:
        if isinstance(item, (tuple, list)) and type(item) is not View:
            yield from _leaves(item)
        else:
            yield item
