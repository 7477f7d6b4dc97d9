"""Layers of transformers' dynamic cache that grow in place, where the stock ones copy it all.

They stand in for the stock layers in every way. Tokens that anyone still holds a view of are never
overwritten, and a tensor that is assigned to them is copied in at the next step.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from kernel_loader._replay.buckets import rows_for
from kernel_loader._replay.shelf import Shelf
from kernel_loader.extensions.core.modes import is_traced, is_unobserved
from kernel_loader.extensions.core.torch_private import is_only_view
from kernel_loader.extensions.core.waiting import is_capturing, is_on_host

LEAST_CAPACITY = 512


class Supply(NamedTuple):
    """Where a layer gets its memory on a GPU."""

    shelf: Shelf
    slot: tuple[str, int]  # which layer of the model it is
    layers: int
    pads_rows: bool  # so that batch sizes share graphs


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """Its tokens lie from `_start` to `_end` of two rooms, each `(B, tokens, H, D)`.

    Memory that is never written costs nothing on a CPU, so the rooms are generous. On a GPU they
    may have more rows than the batch, and the stock code runs if memory is short.
    """

    _stock_class: Any = DynamicLayer
    _rooms: tuple[Tensor, Tensor] | None = None
    _given: list[Any] | None = None  # keys and values that were assigned, and count instead
    _supply: Supply | None = None
    _start = _end = _batch = 0
    _written = 0  # how far the rooms were filled before a crop
    _capacity = 0  # what a step sees of the rooms; a window slides through twice as much

    @classmethod
    def replacing(cls, stock: dict[str, Any], supply: Supply | None = None) -> "GrowingLayer":
        layer, state = object.__new__(cls), dict(stock, _supply=supply)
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
        if not self.make_room(count, (key_states, value_states)):
            return super().update(key_states, value_states, *args, **kwargs)
        assert self._rooms is not None
        first, visible = self.first_visible(), []
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            visible.append(tokens := _tokens(room, self._batch, first, self._end + count))
            tokens.narrow(2, self._end - first, count).copy_(new)
        self.advance(count)
        return tuple(visible)

    def get_seq_length(self) -> Any:
        return self._end - self._start if self._given is None else super().get_seq_length()

    def reorder_cache(self, beam_idx: Any) -> None:
        rooms = self._rooms
        is_unseen = rooms and self._settle() and all(map(is_only_view, rooms))
        is_unseen = is_unseen and beam_idx.shape == (self._batch,)
        if not (rooms and is_unseen and beam_idx.device == rooms[0].device):
            return super().reorder_cache(beam_idx)  # type: ignore[no-any-return]
        if isinstance(self, LinearAttentionLayer):
            LinearAttentionLayer.reorder_cache(self, beam_idx)
        if not is_on_host(beam_idx):  # finding the rows that move would wait
            for tokens in self._pair():
                tokens.copy_(tokens.index_select(0, beam_idx))
            return None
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
        """For that many more tokens. False if it has none to go by, or no memory."""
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
        batch, _, length, _ = held[0].shape
        # On a GPU, a prompt that just fills its rooms would have them made twice.
        spare = 0 if like is None or is_on_host(held[0]) else LEAST_CAPACITY // 8
        capacity = 1 << (max(length + count + spare, LEAST_CAPACITY) - 1).bit_length()
        keys = self._new_room("keys", held[0], capacity)
        if keys is None or (values := self._new_room("values", held[1], capacity)) is None:
            self._given, self._rooms, self._supply = self._pair(), None, None
            return False
        for room, tokens in zip((keys, values), held, strict=True) if length else ():
            _tokens(room, batch, 0, length).copy_(tokens)
        self._rooms, self._given, self._capacity = (keys, values), None, capacity
        self._start, self._end, self._written, self._batch = 0, length, 0, batch
        return True

    def _new_room(self, name: str, like: Tensor, capacity: int) -> Tensor | None:
        batch, heads, _, dim = like.shape
        row = capacity * (1 + self.is_sliding), heads, dim
        if is_on_host(like):
            with torch.inference_mode(False):  # or no later call outside it could write them
                return torch.empty((batch, *row), dtype=like.dtype, device="cpu")
        if self._supply is None:
            return None
        shelf, slot, layers, pads_rows = self._supply
        rows = rows_for(batch) if pads_rows else batch
        return shelf.take((slot, name), (rows, *row), like, 2 * layers)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the stock layer."""
        return object.__new__, (self._stock_class,), self._stock_state()

    def __copy__(self) -> "GrowingLayer":
        return self.replacing(self._stock_state(), self._supply)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GrowingLayer":
        return self.replacing(copy.deepcopy(self._stock_state(), memo), self._supply)

    def _stock_state(self) -> dict[str, Any]:
        keys, values = (None if each is None else each.clone() for each in self._pair())
        state = {name: value for name, value in vars(self).items() if name not in _OWN}
        return state | {"keys": keys, "values": values}

    def _pair(self) -> list[Any]:
        if self._given is not None or self._rooms is None:
            return self._given or [None, None]
        return [_tokens(room, self._batch, self._start, self._end) for room in self._rooms]

    def _settle(self) -> bool:
        """Whether the tokens lie in the rooms, as they do if what was assigned is a run of them."""
        if self._given is not None and self._rooms is not None:
            spans = {*map(_span_in, self._rooms, self._given, (self._batch,) * 2)}
            if len(spans) == 1 and (span := spans.pop()):
                self._written = max(self._written, self._end)
                (self._start, self._end), self._given = span, None
        return self._given is None and self._rooms is not None

    def _takes(self, keys: Any, values: Any) -> bool:
        """Else the stock code concatenates, with its gradient, its promotion or its error."""
        if is_traced() or torch.is_grad_enabled() or not (type(keys) is type(values) is Tensor):
            return False
        if not (keys.dim() == values.dim() == 4 and keys.numel()):
            return False
        if not is_on_host(keys) and (
            self._supply is None
            or (self.is_sliding and keys.shape[2] > LEAST_CAPACITY)  # most of which it will drop
            or is_capturing(keys.device)
        ):
            return False
        if self._given is None and self._rooms:
            held = [(r.dtype, r.device, self._batch, *r.shape[2:]) for r in self._rooms]
        elif self._given and self._given[0] is not None and self._given[0].dim() == 4:
            if not is_unobserved(self._given):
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


class GrowingHybridLayer(GrowingLayer, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    _stock_class = LinearAttentionAndFullAttentionLayer


_OWN = {"_rooms", "_given", "_supply", "_start", "_end", "_batch", "_written", "_capacity"}


def grow_in_place(cache: Any, shelf: Shelf | None = None, part: str = "self") -> None:
    """Swaps the stock layers of a cache that nobody else has. A GPU needs the shelf."""
    pads_rows = {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}
    for place, layer in enumerate(cache.layers):
        supply = Supply(shelf, (part, place), len(cache.layers), pads_rows) if shelf else None
        if type(layer) is DynamicLayer:
            cache.layers[place] = GrowingLayer.replacing(vars(layer), supply)
        elif type(layer) is LinearAttentionAndFullAttentionLayer:
            cache.layers[place] = GrowingHybridLayer.replacing(vars(layer), supply)
        elif type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > 1:
            cache.layers[place] = GrowingWindowLayer.replacing(vars(layer), supply)


def _tokens(room: Tensor, batch: int, start: int, end: int) -> Tensor:
    """As transformers has them: `(B, H, tokens, D)`."""
    (_, _, heads, dim), (row, token, head, _) = room.shape, room.stride()
    return room.as_strided((batch, heads, end - start, dim), (row, head, token, 1), start * token)


def _form(tokens: Tensor) -> tuple[Any, ...]:
    return tokens.dtype, tokens.device, *tokens.shape[:2], tokens.shape[3]


def _span_in(room: Tensor, tokens: Any, batch: int) -> tuple[int, int] | None:
    if type(tokens) is not Tensor or tokens.dim() != 4 or tokens.dtype is not room.dtype:
        return None
    start = tokens.storage_offset() // room.stride(1)
    end = start + tokens.shape[2]
    if end > room.shape[1] or tokens.device != room.device:
        return None
    return (start, end) if tokens.is_set_to(_tokens(room, batch, start, end)) else None
