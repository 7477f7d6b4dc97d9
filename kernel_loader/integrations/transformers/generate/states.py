"""The convolution and recurrent states of a step, which must be written exactly once."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from kernel_loader._replay.shelf import Shelf
from kernel_loader._replay.tape import NotReplayableError

_TABLES = ("conv_states", "recurrent_states")
_FLAGS = ("has_previous_state", "is_conv_states_initialized", "is_recurrent_states_initialized")
_tables_of = operator.attrgetter(*_TABLES)
_shelved: set[int] = set()  # the ids of living states that lie on a shelf


class States:
    """Of the layers that have any. They stay in the stock tables, so the cache is the stock one."""

    def __init__(self, layers: Sequence[Any], count: int, shelf: Shelf | None) -> None:
        if count != 1 or any([layer.record_past for layer in layers]):
            raise NotReplayableError(
                "it has recurrent layers, and takes or may drop several tokens"
            )
        if not all([flag for layer in layers for flag in layer.has_previous_state.values()]):
            raise NotReplayableError("it is the first step")
        tables = [table for layer in layers for table in _tables_of(layer)]
        self._layers, self._stand_ins = layers, list[tuple[Any, Any]]()
        self.tensors = [state for table in tables for state in table.values() if state is not None]
        if shelf is not None and not _shelved.issuperset(map(id, self.tensors)):
            self.tensors = _on_shelf(tables, shelf, len(self.tensors))
        self.key = (*[state is None for table in tables for state in table.values()],)
        self.length: Tensor = layers[0].cumulative_length_linear

    def stand_in(self, real: Any, layer: Any = None) -> Any:
        """A layer with the real one's states, which only notes what is added to its count."""
        layer = _Recurrent(self.length) if layer is None else layer
        for name in (*_TABLES, *_FLAGS, "conv_kernel_size"):
            setattr(layer, name, dict(getattr(real, name)))
        layer.record_past, layer.cumulative_length_linear = False, _Count()
        self._stand_ins.append((layer, real))
        return layer

    def confirm(self) -> None:
        """That a rehearsal has done to the stand-ins no more than a replay will to the layers."""
        stand_ins, self._stand_ins = self._stand_ins, []
        for layer, real in stand_ins:
            ids = [
                [*map(id, table.values())] for each in (layer, real) for table in _tables_of(each)
            ]
            if ids[:2] != ids[2:] or getattr(layer.cumulative_length_linear, "added", 0) != 1:
                raise NotReplayableError("it does not update its recurrent states in place")

    def advance(self) -> None:
        torch._foreach_add_([layer.cumulative_length_linear for layer in self._layers], 1)


class _Count:
    added = 0

    def add_(self, tokens: int) -> None:
        self.added += tokens


class _Recurrent(LinearAttentionLayer):  # type: ignore[misc]
    def __init__(self, length: Tensor) -> None:
        self._length = length

    def get_seq_length(self) -> Any:
        return self._length


def _on_shelf(tables: Sequence[dict[int, Any]], shelf: Shelf, count: int) -> list[Tensor]:
    """A graph is tied to addresses, which the shelf gives to the next sequence too."""
    states = []
    for place, table in enumerate(tables):
        for slot, state in table.items():
            if state is not None and id(state) not in _shelved:
                kept = shelf.take(("state", place, slot), (*state.shape,), state, count)
                if kept is None:
                    raise NotReplayableError("memory is short")
                table[slot] = kept.copy_(state)
                _shelved.add(id(kept))
                weakref.finalize(kept, _shelved.discard, id(kept))
        states += [state for state in table.values() if state is not None]
    return states
