"""Flattened batches: documents that share a row, and that `cu_seq_lens_*` keep apart.

With padding, a position bias, the caller's own mask or `torch.compile`, a dense mask keeps them
apart, at the cost of the whole row. A GPU does not read the bounds if `max_length_*` are integers.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils import is_tracing

from kernel_loader._dispatch.warn import warn_once
from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import jit_tracing
from kernel_loader.extensions.core.waiting import (
    check_without_waiting,
    checks_by_itself,
    is_on_host,
    may_wait_for,
)
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.integrations.transformers.attention.masks import Documents, Pattern
from kernel_loader.integrations.transformers.attention.one_pass import shared_by_layers

_NO_MASK = torch.empty(0, device="cpu")
_looked_at: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


class Bounds(NamedTuple):
    """The running totals of the documents' lengths, from 0, over all the rows of a batch."""

    queries: Tensor
    keys: Tensor
    longest: int | None  # if the batch says so on the host
    shared: dict[Any, Any]  # with the other layers of this pass


def bounds_of(module: Any, keywords: dict[str, Any], batch: int) -> Bounds | None:
    """None if there is nothing to keep apart."""
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if (queries is None and keys is None) or not _attends_to_tokens(module):
        return None
    as_given = [totals for totals in (queries, keys) if totals is not None]
    queries = _checked("cu_seq_lens_q", keys if queries is None else queries)
    keys = queries if keys is None else _checked("cu_seq_lens_k", keys)
    if queries.shape != keys.shape:
        raise ValueError(
            f"cu_seq_lens_k has {len(keys) - 1} sequences, but cu_seq_lens_q has {len(queries) - 1}"
        )
    may_grow = not is_compiling() and jit_tracing() and batch == 1  # the trace keeps this choice
    if not may_grow and len(queries) - 1 <= batch:
        return None
    if is_traced():
        return Bounds(queries, keys, None, {})
    lengths = [keywords.get("max_length_q"), keywords.get("max_length_k")]
    known = [length for length in lengths if isinstance(length, int)]
    longest = max(known) if len(known) == 2 else None
    return Bounds(queries, keys, longest, shared_by_layers(module, *as_given))


def kept_apart(
    pattern: Pattern, given: Tensor | None, bounds: Bounds, q: Tensor, *, may_pack: bool
) -> Pattern:
    """The pattern of the `given` mask, within each document. It is packed where that can be."""
    (batch, queries, _, _), (keys, causal, window, mask, documents) = q.shape, pattern
    if is_traced():
        end = bounds.keys[-1]
        fits = end <= keys if batch == 1 else end == batch * keys
        check_without_waiting(fits, "cu_seq_lens_k does not fit the layer's keys")
    else:
        keys, found = _documents(bounds, pattern, given, q)
        if found is None and documents is not None:
            mask = given
        if may_pack and mask is None and found is not None:
            return Pattern(keys, causal, window, None, found)
    apart = _same_document(bounds, batch, queries, keys, causal, q.device)
    if mask is not None:
        mask = mask[..., :keys]
        apart = torch.where(apart, mask, -torch.inf) if mask.is_floating_point() else mask & apart
    return Pattern(keys, causal and given is not None, window, apart)


def check_chunks(module: Any, mask: Tensor, bounds: Bounds) -> None:
    """Llama 4 counts its chunks from the row's start, unless its mask knows of the documents."""
    size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    queries, keys = mask.shape[-2:]
    if not size or len(mask) != 1 or not size < queries <= keys:
        return
    starts = bounds.keys[1:-1].to(mask.device, torch.long).clamp(1, queries - 1)
    leaks = _visible(mask[0, 0, starts, starts - 1]).any()
    chunked = ~_visible(mask[0, 0, size, size - 1])
    message = "with cu_seq_lens_q, chunked attention needs position_ids and use_cache=False"
    check_without_waiting(~(leaks & chunked), message)


def warn_if_mixed(module: Any, positions: Any, pattern: Pattern) -> None:
    """With a cache, transformers' masks ignore position ids that restart, and so does eager."""
    whole_rows = pattern.causal and pattern.padding is None and pattern.documents is None
    first_layer = not getattr(module, "layer_idx", None)
    if not (whole_rows and first_layer and isinstance(positions, Tensor)) or is_traced():
        return
    if positions.dim() == 2 and positions.shape[1] > 1 and _restart(module, positions):
        message = "position_ids restart within a row, but its documents attend to one another"
        warn_once("documents", f"{message}; pass use_cache=False and no attention_mask")


def _restart(module: Any, positions: Tensor) -> bool:
    """On an accelerator, only a layer's first batch is worth a wait."""
    if not may_wait_for(positions) or is_tracing(positions):
        return False
    if not is_on_host(positions):
        if not isinstance(module, torch.nn.Module) or module in _looked_at:
            return False
        _looked_at.add(module)
    return bool((positions.diff() < 0).any())


def _visible(mask: Tensor) -> Tensor:
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask


def _documents(
    bounds: Bounds, pattern: Pattern, given: Tensor | None, q: Tensor
) -> tuple[int, Documents | None]:
    """The number of keys that count, and the documents, unless the mask has others."""
    # The mask may be large, and must not outlive the pass.
    by_mask = bounds.shared.setdefault((*q.shape[:2], pattern.keys), WeakIdKeyDictionary())
    owner = _NO_MASK if given is None else given
    if owner not in by_mask:
        find = _read_documents if _needs_reading(bounds, pattern, q) else _unread_documents
        by_mask[owner] = find(bounds, pattern, given, q)
    found: tuple[int, Documents | None] = by_mask[owner]
    return found


def _needs_reading(bounds: Bounds, pattern: Pattern, q: Tensor) -> bool:
    """One wait costs less than kernels that are launched as if each document filled the batch."""
    if not may_wait_for(bounds.keys):
        return False
    may_have_gaps = q.shape[0] > 1 and q.shape[1] != pattern.keys  # each row of a static cache
    is_unbounded = bounds.longest is None and pattern.documents is None
    return may_have_gaps or is_unbounded or not checks_by_itself(bounds.keys.device)


def _read_documents(
    bounds: Bounds, pattern: Pattern, given: Tensor | None, q: Tensor
) -> tuple[int, Documents | None]:
    (batch, queries, _, _), keys = q.shape, pattern.keys
    if "totals" not in bounds.shared:
        totals = (bounds.queries.to(bounds.keys.device), bounds.keys)
        bounds.shared["totals"] = torch.stack(totals).tolist()
    q_ends, k_ends = bounds.shared["totals"]
    spare_keys = queries < keys and k_ends[-1] <= batch * queries
    if spare_keys and (given is None or not _visible(given[..., queries:]).any()):
        keys = queries  # the rest is the empty tail of a static cache
    of_queries, of_keys = _lengths(q_ends, k_ends, batch, queries, keys)
    if (known := pattern.documents) is not None:
        return keys, known if of_queries == of_keys == known.keys.seqlens else None
    info = SeqLenInfo.from_lengths(of_queries)
    return keys, Documents(
        info, info if of_keys == of_queries else SeqLenInfo.from_lengths(of_keys)
    )


def _unread_documents(
    bounds: Bounds, pattern: Pattern, given: Tensor | None, q: Tensor
) -> tuple[int, Documents | None]:
    """By the rules of `_read_documents`, computed and checked on the device."""
    (batch, queries, _, _), keys = q.shape, pattern.keys
    q_ends, k_ends = (totals.to(q.device, torch.long) for totals in bounds[:2])
    rises = (
        ((q_ends.diff() >= 0) & (k_ends.diff() >= 0)).all() & (q_ends[0] == 0) & (k_ends[0] == 0)
    )
    check_without_waiting(rises, "cu_seq_lens_q and cu_seq_lens_k must start at 0 and never fall")
    fits = (q_ends[-1] == batch * queries) & (k_ends[-1] == batch * keys)
    alike = (q_ends == k_ends).all()
    if batch == 1 and queries <= keys:
        has_tail = k_ends[-1] <= queries  # of padding, or of a static cache
        if given is not None and queries < keys:
            has_tail = has_tail & ~_visible(given[..., queries:]).any()
        fits = fits | (alike & (has_tail | (k_ends[-1] == keys)))
        q_ends = (q_ends - (q_ends[-1] - queries).clamp(min=0)).clamp(min=0)  # the last were kept
    check_without_waiting(fits, "cu_seq_lens_q and cu_seq_lens_k do not fit the layer's tokens")
    longest = batch * max(queries, keys) if bounds.longest is None else bounds.longest
    if (known := pattern.documents) is not None:  # a document ends where either says so
        if queries != keys:
            return keys, None
        check_without_waiting(alike, "position_ids restart, so cu_seq_lens_q and _k must be equal")
        q_ends = torch.cat((q_ends, known.keys._on(q.device)[0][1:-1])).sort().values
        k_ends, longest = q_ends, known.keys.max_seqlen
    padding = (batch * queries - q_ends[-1:]).clamp(0, longest)  # one more document
    infos = (
        SeqLenInfo._unread(torch.cat((ends, ends[-1:] + padding)), longest)
        for ends in (q_ends, k_ends)
    )
    return keys, Documents(*infos)


def _lengths(
    q_ends: list[int], k_ends: list[int], batch: int, queries: int, keys: int
) -> tuple[list[int], list[int]]:
    """The documents' numbers of queries and of keys, which add up to those of the call."""
    for name, ends in (("cu_seq_lens_q", q_ends), ("cu_seq_lens_k", k_ends)):
        if ends[0] != 0 or ends != sorted(ends):
            raise ValueError(f"{name} is {ends}; it must start at 0 and never fall")
    given = q_ends[-1], k_ends[-1]
    if batch == 1 and q_ends == k_ends and queries <= keys:
        if queries == keys > k_ends[-1]:  # padding after the last document
            q_ends = k_ends = [*k_ends, keys]
        q_ends = [max(end - (keys - queries), 0) for end in q_ends]  # only the last were kept
    if (q_ends[-1], k_ends[-1]) != (batch * queries, batch * keys):
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k cover {given[0]} queries and {given[1]} keys, "
            f"but the layer has {batch * queries} and {batch * keys}"
        )
    return _differences(q_ends), _differences(k_ends)


def _same_document(
    bounds: Bounds, batch: int, queries: int, keys: int, causal: bool, device: torch.device
) -> Tensor:
    """The same as a `(B, 1, Sq, Sk)` mask. It reads no value, so it compiles."""
    q_ends, k_ends = (totals.to(device, torch.long) for totals in bounds[:2])
    q_at = torch.arange(batch * queries, device=device).view(batch, 1, queries, 1)
    k_at = torch.arange(batch * keys, device=device).view(batch, 1, 1, keys)
    if queries < keys:
        q_at = q_at + (q_ends[-1] - batch * queries).clamp(min=0)
    q_document = (q_at[..., None] >= q_ends[1:]).sum(-1)
    mask = q_document == (k_at[..., None] >= k_ends[1:]).sum(-1)
    if causal:
        cached = (k_ends - q_ends)[(q_document + 1).clamp(max=q_ends.shape[0] - 1)]
        mask = mask & (k_at <= q_at + cached)
    return mask


def _attends_to_tokens(module: Any) -> bool:
    """Models hand their keywords to vision and audio towers too, whose rows are not the text's."""
    config = getattr(module, "config", None)
    stock = type(config).__module__.startswith("transformers.")
    return not stock or hasattr(config, "vocab_size") or getattr(module, "is_causal", None) is True


def _checked(name: str, totals: object) -> Tensor:
    if not isinstance(totals, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(totals).__name__}")
    check_dtype(name, totals, INDEX_DTYPES)
    if totals.dim() == 2 and len(totals) == 1:  # some collators add a batch dimension
        totals = totals[0]
    if totals.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(totals.shape)}; it must be one-dimensional")
    return totals


def _differences(ends: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(ends)]
