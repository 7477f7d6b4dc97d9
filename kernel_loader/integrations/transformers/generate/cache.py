"""Layers of transformers' dynamic cache that grow in place, where the stock ones copy it all.

They stand in for the stock layers in every way. Tokens that anyone still holds a view of are never
overwritten, and a tensor that is assigned to them is copied in at the next step.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kernel_loader.extensions.core.modes import is_traced, is_unobserved
from kernel_loader.extensions.core.torch_private import is_only_view

LEAST_CAPACITY = 512


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """Its tokens lie from `_start` to `_end` of two rooms, each `(B, tokens, H, D)`.

    Memory that is never written costs nothing on a CPU, so the rooms are generous.
    """

    _stock_class: Any = DynamicLayer
    _rooms: tuple[Tensor, Tensor] | None = None
    _given: list[Any] | None = None  # keys and values that were assigned, and count instead
    _start = _end = 0
    _written = 0  # how far the rooms were filled before a crop
    _capacity = 0  # what a step sees of the rooms; a window slides through twice as much

    @classmethod
    def replacing(cls, stock: dict[str, Any]) -> "GrowingLayer":
        layer, state = object.__new__(cls), dict(stock)
        layer._given = [state.pop("keys"), state.pop("values")]
        for name, value in state.items():
            setattr(layer, name, value)
        return layer

    @property
    def keys(self) -> Any:
        return self._pair()[0]

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._given = [keys, self._pair()[1]]

    @property
    def values(self) -> Any:
        return self._pair()[1]

    @values.setter
    def values(self, values: Any) -> None:
        self._given = [self._pair()[0], values]

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._takes(key_states, value_states):
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count = key_states.shape[2]
        self.make_room(count, (key_states, value_states))
        assert self._rooms is not None
        first, visible = self.first_visible(), []
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            visible.append(tokens := _tokens(room, first, self._end + count))
            tokens.narrow(2, self._end - first, count).copy_(new)
        self.advance(count)
        return tuple(visible)

    def get_seq_length(self) -> Any:
        return self._end - self._start if self._given is None else super().get_seq_length()

    def reorder_cache(self, beam_idx: Any) -> None:
        rooms = self._rooms
        is_unseen = rooms and self._settle() and all(map(is_only_view, rooms))
        if not (rooms and is_unseen and beam_idx.shape == rooms[0].shape[:1] and beam_idx.is_cpu):
            return super().reorder_cache(beam_idx)  # type: ignore[no-any-return]
        moved = (beam_idx != torch.arange(len(beam_idx), device="cpu")).nonzero().flatten()
        sources = beam_idx[moved]
        for room in rooms:
            tokens = room[:, self._start : self._end]
            tokens.index_copy_(0, moved, tokens.index_select(0, sources))

    def first_visible(self) -> int:
        """Of the tokens that the next ones attend to."""
        return self._start

    def advance(self, count: int) -> None:
        self._end += count

    def make_room(self, count: int, like: tuple[Tensor, Tensor] | None = None) -> bool:
        """For that many more tokens. False if it holds none, and has no new ones to go by."""
        if self._settle():
            assert self._rooms is not None
            first = self.first_visible()
            fits = self._end + count <= first + self._capacity <= self._rooms[0].shape[1]
            if fits and (self._written <= self._end or all(map(is_only_view, self._rooms))):
                self._written = 0
                return True
        held = self._pair()
        if held[0] is None or held[0].dim() != 4:
            if like is None:
                return False
            held = [each[:, :, :0] for each in like]
        length = held[0].shape[2]
        needed = max(length + count, LEAST_CAPACITY)
        capacity = 1 << (needed - 1).bit_length()
        with torch.inference_mode(False):  # or no later call outside it could write them
            rooms = [_room(each, capacity * (1 + self.is_sliding)) for each in held]
        for room, tokens in zip(rooms, held, strict=True):
            _tokens(room, 0, length).copy_(tokens)
        self._rooms, self._given, self._capacity = (rooms[0], rooms[1]), None, capacity
        self._start, self._end, self._written = 0, length, 0
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the stock layer."""
        return object.__new__, (self._stock_class,), self._stock_state()

    def __copy__(self) -> "GrowingLayer":
        return self.replacing(self._stock_state())

    def __deepcopy__(self, memo: dict[int, Any]) -> "GrowingLayer":
        return self.replacing(copy.deepcopy(self._stock_state(), memo))

    def _stock_state(self) -> dict[str, Any]:
        keys, values = (None if each is None else each.clone() for each in self._pair())
        state = {name: value for name, value in vars(self).items() if name not in _OWN}
        return state | {"keys": keys, "values": values}

    def _pair(self) -> list[Any]:
        if self._given is not None or self._rooms is None:
            return self._given or [None, None]
        return [_tokens(room, self._start, self._end) for room in self._rooms]

    def _settle(self) -> bool:
        """Whether the tokens lie in the rooms, as they do if what was assigned is a run of them."""
        if self._given is not None and self._rooms is not None:
            spans = {*map(_span_in, self._rooms, self._given)}
            if len(spans) == 1 and (span := spans.pop()):
                self._written = max(self._written, self._end)
                (self._start, self._end), self._given = span, None
        return self._given is None and self._rooms is not None

    def _takes(self, keys: Any, values: Any) -> bool:
        """Else the stock code concatenates, with its gradient, its promotion or its error."""
        if is_traced() or torch.is_grad_enabled() or not (type(keys) is type(values) is Tensor):
            return False
        if not (keys.is_cpu and keys.dim() == values.dim() == 4 and keys.numel()):
            return False
        if self._given is None and self._rooms:
            held = [(room.dtype, room.shape[0], *room.shape[2:]) for room in self._rooms]
        elif self._given and self._given[0] is not None and self._given[0].dim() == 4:
            if not (is_unobserved(self._given) and self._given[0].is_cpu):
                return False
            held = [*map(_form, self._given)]
        else:
            return keys.shape[2] == values.shape[2]
        return held == [_form(keys), _form(values)] and keys.shape[2] == values.shape[2]


class GrowingWindowLayer(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    _stock_class = DynamicSlidingWindowLayer

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def first_visible(self) -> int:
        return max(self._start, self._end - int(self.sliding_window) + 1)

    def advance(self, count: int) -> None:
        self._end += count
        self.cumulative_length += count
        if not self.record_past:
            self._start = self.first_visible()


_OWN = {"_rooms", "_given", "_start", "_end", "_written", "_capacity"}


def grow_in_place(cache: Any) -> None:
    """Swaps the stock layers of a cache that nobody else has."""
    for place, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[place] = GrowingLayer.replacing(vars(layer))
        elif type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > 1:
            cache.layers[place] = GrowingWindowLayer.replacing(vars(layer))


def _room(like: Tensor, tokens: int) -> Tensor:
    batch, heads, _, dim = like.shape
    return torch.empty((batch, tokens, heads, dim), dtype=like.dtype, device="cpu")


def _tokens(room: Tensor, start: int, end: int) -> Tensor:
    """As transformers has them: `(B, H, tokens, D)`."""
    (batch, _, heads, dim), (row, token, head, _) = room.shape, room.stride()
    return room.as_strided((batch, heads, end - start, dim), (row, head, token, 1), start * token)


def _form(tokens: Tensor) -> tuple[Any, ...]:
    return tokens.dtype, *tokens.shape[:2], tokens.shape[3]


def _span_in(room: Tensor, tokens: Any) -> tuple[int, int] | None:
    if type(tokens) is not Tensor or tokens.dim() != 4 or tokens.dtype is not room.dtype:
        return None
    start = tokens.storage_offset() // room.stride(1)
    end = start + tokens.shape[2]
    is_run = end <= room.shape[1] and tokens.is_cpu and tokens.is_set_to(_tokens(room, start, end))
    return (start, end) if is_run else None
