"""Attention in a graph, which gets a cache's whole rooms and works out which slots hold tokens."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.paged import has_paged_kernel
from kernel_loader._replay.tape import NotReplayableError
from kernel_loader.extensions.core.torch_private import (
    without_dispatch_modes,
    without_function_modes,
)
from kernel_loader.integrations.transformers.attention.stepping import Mask


class Places:
    """Of the layers that see the same tokens. What it works out, they share."""

    def __init__(
        self,
        rows: int,
        width: int,
        added: int,
        first: Tensor | None,
        end: Tensor,
        padding: Tensor | None,
        window: int | None,
    ) -> None:
        """In each row, the earlier tokens lie from `first` to `end`, and the added ones follow."""
        self.rows, self.width, self.added, self.window = rows, width, added, window
        self._first, self._end, self.padding = first, end, padding
        self._masks: dict[Mask, Tensor] = {}
        self._pages: dict[bool, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def new_slots(self) -> Tensor:
        starts = self._row_starts + self._end
        return (starts + self._counting(self.added) if self.added > 1 else starts).flatten()

    def pages(self, is_padded: bool) -> tuple[Tensor, Tensor]:
        """A block table and the lengths. A row is one block if it can be, and else each token."""
        if is_padded not in self._pages:
            if is_padded and self.padding is not None:  # which is false outside the tokens
                lengths = self.padding.sum(1)
                places = self._counting(self.width).expand(self.rows, -1)
                ranks = self.padding.cumsum(1) * self.padding  # 0 gathers all that are left out
                table = ranks.new_zeros(self.rows, self.width + 1).scatter_(1, ranks, places)
                table = table[:, 1:] + self._row_starts
            elif self._first is None:
                table = self._counting(self.rows)[:, None]
                lengths = self._end.expand(self.rows) + self.added
            else:
                table = self._row_starts + self._first + self._counting(self.width // 2)
                lengths = (self._end - self._first).expand(self.rows) + self.added
            self._pages[is_padded] = table, lengths
        return self._pages[is_padded]

    def mask(self, said: Mask, has_bias: bool) -> Tensor:
        """`(rows or 1, 1, queries or 1, width)`."""
        if has_bias and self._first is not None:
            raise NotReplayableError("it has both a sliding window and a bias by position")
        if said not in self._masks:
            keys = self._counting(self.width)[None, None, None]
            queries = self._end + self._counting(max(self.added, 1))[:, None]
            seen = keys < self._end + self.added
            seen = seen & (keys <= queries) if said.causal else seen
            seen = seen & (keys >= queries - said.window[0]) if said.window else seen
            seen = seen if self._first is None else seen & (keys >= self._first)
            if said.is_padded and self.padding is not None:
                seen = seen & self.padding[:, None, None]
            self._masks[said] = seen
        return self._masks[said]

    @functools.cached_property
    def _row_starts(self) -> Tensor:
        return self._counting(self.rows, self.width)[:, None]

    def _counting(self, count: int, step: int = 1) -> Tensor:
        return torch.arange(0, count * step, step, device=self._end.device)


class Slots(NamedTuple):
    """What one layer's queries attend to, on a GPU."""

    keys: Tensor  # (rows, width, H, D)
    values: Tensor
    places: Places

    def write(self, keys: Tensor, values: Tensor) -> None:
        slots = self.places.new_slots
        if self._has_kernels():
            kernel("kv_cache_write")(keys, values, *self[:2], slots, check_indices=False)
        else:
            self.keys.flatten(0, 1).index_copy_(0, slots, keys)
            self.values.flatten(0, 1).index_copy_(0, slots, values)

    def attend(self, q: Tensor, said: Mask, options: dict[str, Any]) -> Tensor | None:
        """None if it takes a mask to say what the queries see."""
        places, window, is_single = self.places, said.window, q.shape[1] == 1
        is_padded = said.is_padded and places.padding is not None
        if is_single and window and places.window and places.window <= window[0] + 1:
            window = None  # the layer has dropped all that lies outside it
        # A table leaves the padding out, which would shift a window or the diagonal.
        if is_padded and (window or not is_single):
            return None
        if options.get("dropout_p") or not (is_single or said.causal) or not self._has_kernels():
            return None
        table, lengths = places.pages(is_padded)
        is_by_token = is_padded or places.window is not None
        rooms = (room.flatten(0, 1)[:, None] if is_by_token else room for room in self[:2])
        scores = {name: options[name] for name in ("scale", "softcap", "sinks")}
        out: Tensor = kernel("paged_attention")(
            q, *rooms, table, lengths, window=window, check_indices=False, **scores
        )
        return out.contiguous()

    def _has_kernels(self) -> bool:
        with without_function_modes(), without_dispatch_modes():  # its first answer runs a sample
            return has_paged_kernel(self.keys, self.values)


class _Thread(threading.local):
    has_padding_behind = False


_thread = _Thread()


@contextlib.contextmanager
def with_padding_behind() -> Iterator[None]:
    """For the rehearsal of a prompt with more tokens at its end, which no real one may see."""
    _thread.has_padding_behind = True
    try:
        yield
    finally:
        _thread.has_padding_behind = False


def require_causal() -> None:
    """Attention that is not causal calls this."""
    if _thread.has_padding_behind:
        raise NotReplayableError("its attention is not plainly causal")
