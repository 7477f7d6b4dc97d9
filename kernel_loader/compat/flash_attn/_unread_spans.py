"""Decoding from a cache, with lengths and tables that stay on their device.

No shape and no choice depends on their values, so a recorded call can run again with others.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.paged import has_paged_kernel
from kernel_loader.compat.flash_attn._caches import Caches
from kernel_loader.compat.flash_attn._pages import gather_pages, slots_at, used_blocks
from kernel_loader.extensions.core.waiting import check_without_waiting
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_FEW_QUERIES = 16  # so many may each read the keys by themselves


class UnreadSpans:
    """As `ReadSpans`. A bad value fails an assertion on the device, and nothing is written."""

    def __init__(
        self, caches: Caches, firsts: int | Tensor, starts: int | Tensor, added: int
    ) -> None:
        self._caches, self._added = caches, added
        if caches.table is None:
            self._name = "k_cache"
            self._blocks = torch.arange(caches.batch, device=caches.k.device)[:, None]
        else:
            self._name, self._blocks = caches.table
        caches.check_room(added if isinstance(starts, Tensor) else starts + added)
        starts = self._for_each_sequence(starts)
        self._starts = starts.clamp(0, caches.room - added)
        self._ends = self._starts + added if added else self._starts
        self._is_valid: Tensor | None = None
        self._require(
            self._starts == starts, f"cache_seqlens is negative, or too large for {self._name}"
        )
        self._firsts = None
        if isinstance(firsts, Tensor) or firsts > 0:
            firsts = self._for_each_sequence(firsts)
            self._firsts = firsts.clamp(min=0).minimum(self._starts)
            self._require(self._firsts == firsts, "cache_leftpad must be from 0 to cache_seqlens")

    def angles(self, cos: Tensor, sin: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Their rows for `count` positions from each start, as `(B, count, R/2)`."""
        positions = _following(self._starts, count)
        self._require(positions < cos.shape[0], "rotary_cos and rotary_sin have too few positions")
        positions = positions.clamp(max=cos.shape[0] - 1)
        return cos[positions], sin[positions]

    def append(self, k: Tensor, v: Tensor) -> None:
        caches = self._caches
        blocks, size = caches.k.shape[:2]
        positions = _following(self._starts, self._added)
        if caches.table is None:
            slots = positions.add(self._blocks, alpha=size)
        else:
            slots = slots_at(positions, self._blocks, size)
            exists = slots.clamp(0, blocks * size - 1) == slots
            self._require(exists, f"{self._name} has an index outside the cache")
        assert self._is_valid is not None
        slots = slots.where(self._is_valid, -1)  # a compiler may put the assertions later
        new = k.flatten(0, 1), v.flatten(0, 1)
        kernel("kv_cache_write")(*new, caches.k, caches.v, slots.flatten(), check_indices=False)

    def attend(self, q: Tensor, causal: bool, return_lse: bool, scores: dict[str, Any]) -> Any:
        caches, blocks, lengths = self._caches, self._blocks, self._ends
        k, v, room, queries = caches.k, caches.v, caches.room, q.shape[1]
        if self._firsts is not None:  # as blocks of one token, a sequence can begin anywhere
            positions = _following(self._firsts, room).clamp(max=room - 1)
            blocks, lengths = slots_at(positions, blocks, k.shape[1]), lengths - self._firsts
            k, v = k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
        if (causal or queries == 1) and not return_lse and has_paged_kernel(k, v):
            if queries == 1 or queries <= self._added:
                return _paged(q, k, v, blocks, lengths, scores)
            if queries <= _FEW_QUERIES:
                return _paged_one_by_one(q, k, v, blocks, lengths, scores)
        if caches.table is None and self._firsts is None:
            k, v = k[: caches.batch], v[: caches.batch]
        else:
            blocks = used_blocks(self._name, blocks, k, lengths)
            k, v = gather_pages(k, blocks, room), gather_pages(v, blocks, room)
        info = SeqLenInfo._unread(F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), room)
        return kernel("flash_attention")(
            q, k, v, seq_len_info_kv=info, causal=causal, return_lse=return_lse, **scores
        )

    def _for_each_sequence(self, given: int | Tensor) -> Tensor:
        device = self._caches.k.device
        if isinstance(given, Tensor):
            return given.to(device)
        return torch.full((self._caches.batch,), given, device=device)

    def _require(self, condition: Tensor, message: str) -> None:
        holds = condition.all()
        check_without_waiting(holds, message)
        self._is_valid = holds if self._is_valid is None else self._is_valid & holds


def _following(firsts: Tensor, count: int) -> Tensor:
    """`count` positions from each of `firsts`, in int64."""
    if count == 1:
        return firsts.long()[:, None]
    return firsts[:, None] + torch.arange(count, device=firsts.device)


def _paged(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, lengths: Tensor, scores: dict[str, Any]
) -> Tensor:
    out: Tensor = kernel("paged_attention")(q, k, v, blocks, lengths, check_indices=False, **scores)
    return out


def _paged_one_by_one(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, lengths: Tensor, scores: dict[str, Any]
) -> Tensor:
    """Each query as a sequence of its own: the op refuses more queries than keys."""
    batch, queries = q.shape[:2]
    lengths = _following(lengths - (queries - 1), queries).clamp(min=0).flatten()
    slopes = scores["alibi_slopes"]
    if isinstance(slopes, Tensor) and slopes.dim() == 2:
        scores = {**scores, "alibi_slopes": slopes.repeat_interleave(queries, 0)}
    blocks = blocks.repeat_interleave(queries, 0)
    out = _paged(q.flatten(0, 1)[:, None], k, v, blocks, lengths, scores)
    return out.view(batch, queries, *out.shape[2:])
