"""Decoding from a cache, with lengths that the host knows."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader.compat.flash_attn._caches import Caches
from kernel_loader.compat.flash_attn._pages import gather_pages, used_blocks
from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


class ReadSpans:
    """Each sequence holds the tokens from its first to its start, and gains `added` more."""

    def __init__(
        self, caches: Caches, firsts: int | Tensor, starts: int | Tensor, added: int
    ) -> None:
        self._caches, self._device = caches, caches.k.device
        self._starts = _read("cache_seqlens", starts, caches.batch)
        self._firsts = _read("cache_leftpad", firsts, caches.batch)
        if any(first > start for first, start in zip(self._firsts, self._starts, strict=True)):
            raise ValueError(
                f"cache_leftpad is {self._firsts}, beyond cache_seqlens, {self._starts}"
            )
        self._ends = [start + added for start in self._starts]
        self._end = max([0, *self._ends])
        caches.check_room(self._end)
        self._blocks = None
        if caches.table is not None:
            self._lengths = self._column(self._starts)[:, 0] + added
            self._blocks = used_blocks(*caches.table, caches.k, self._lengths)

    def angles(self, cos: Tensor, sin: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Their rows for `count` positions from each start, as `(1 or B, count, R/2)`."""
        start = max([0, *self._starts])
        if cos.shape[0] < start + count:
            raise ValueError(
                f"rotary_cos and rotary_sin have {cos.shape[0]} rows, "
                f"but need at least {start + count} positions"
            )
        if _are_equal(self._starts):
            return cos[None, start : start + count], sin[None, start : start + count]
        positions = self._positions(count)
        return cos[positions], sin[positions]

    def append(self, k: Tensor, v: Tensor) -> None:
        caches, size = self._caches, self._caches.k.shape[1]
        where: tuple[Any, Any]
        if self._blocks is not None:
            positions = self._positions(k.shape[1])
            where = self._blocks.gather(1, positions // size), positions % size
        elif _are_equal(self._starts):
            where = slice(caches.batch), slice(self._end - k.shape[1], self._end)
        else:
            rows = torch.arange(caches.batch, device=self._device)
            where = rows[:, None], self._positions(k.shape[1])
        caches.k[where], caches.v[where] = k.clone(), v.clone()  # either may be a view of a cache

    def attend(self, q: Tensor, causal: bool, return_lse: bool, scores: dict[str, Any]) -> Any:
        k, v, batch = self._caches.k, self._caches.v, self._caches.batch
        if self._blocks is not None:
            queries = q.shape[1]
            fits = batch and min(self._ends) >= queries and not any(self._firsts)
            if fits and not return_lse and (causal or queries == 1):
                return kernel("paged_attention")(q, k, v, self._blocks, self._lengths, **scores)
            k, v = (gather_pages(cache, self._blocks, self._end) for cache in (k, v))
        first = min(self._firsts) if batch else 0
        k, v, info = k[:batch, first : self._end], v[:batch, first : self._end], self._real(first)
        return kernel("flash_attention")(
            q, k, v, seq_len_info_kv=info, causal=causal, return_lse=return_lse, **scores
        )

    def _real(self, first: int) -> SeqLenInfo | None:
        """The real keys among those from `first` on. None if all sequences have the same span."""
        if _are_equal(self._firsts):
            lengths = [end - first for end in self._ends]
            return None if _are_equal(lengths) else SeqLenInfo.from_lengths(lengths)
        firsts, ends = torch.tensor([self._firsts, self._ends])[..., None]
        positions = torch.arange(first, self._end)
        return SeqLenInfo.materialize((firsts <= positions) & (positions < ends))

    def _positions(self, count: int) -> Tensor:
        return self._column(self._starts) + torch.arange(count, device=self._device)

    def _column(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)[:, None]


def _read(name: str, given: int | Tensor, batch: int) -> list[int]:
    if not isinstance(given, Tensor):
        return [given] * batch
    refuse_host_read(name, given)
    values: list[int] = given.tolist()
    if min(values, default=0) < 0:
        raise ValueError(f"{name} has a negative value, {min(values)}")
    return values


def _are_equal(values: list[int]) -> bool:
    return all([value == values[0] for value in values])
