"""The mask function: transformers' own dense mask, and a cheaper way to say the same."""

import contextlib
import inspect
import itertools
import math
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import masking_utils
from transformers.utils import is_tracing

from kernel_loader._dispatch.mask_notes import attach_note, note_on
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import base_of
from kernel_loader.extensions.core.waiting import graph_recording, is_on_host, may_wait_for
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.integrations.transformers.attention.families import (
    needs_causal_masks,
    takes_sdpa_masks,
)
from kernel_loader.integrations.transformers.attention.stepping import is_of_a_step, step_mask
from kernel_loader.integrations.transformers.probing import require

_BUILDERS = (
    "and_masks bidirectional_mask_function causal_mask_function eager_mask sdpa_mask "
    "packed_sequence_mask_function remap_positions_for_packed_sequence "
    "sliding_window_causal_mask_function"
)
require(*(f"transformers.masking_utils:{name}" for name in _BUILDERS.split()))

_SIZES = {"batch_size", "q_length", "kv_length"}
_UNDERSTOOD = _SIZES | {
    *("q_offset", "kv_offset", "mask_function", "attention_mask", "local_size", "use_vmap"),
    *("allow_is_causal_skip", "allow_is_bidirectional_skip", "config", "device", "dtype"),
}
_BAND_ROWS = 256  # of a sliding window's mask, made at a time


class Documents(NamedTuple):
    """Those that share the rows of a batch, row by row."""

    queries: SeqLenInfo
    keys: SeqLenInfo


class Pattern(NamedTuple):
    """A mask in the kernel's terms, so that no layer has to read `Sq * Sk` entries."""

    keys: int  # those that follow are the empty tail of a static cache
    causal: bool
    window: tuple[int, int] | None
    padding: Tensor | None  # (B, 1, 1, keys), or else all that the other fields cannot say
    documents: Documents | None = None


def make_mask(*unknown: Any, **given: Any) -> Tensor | None:
    """Models slice, extend and feed back what this returns, so it has to be a real tensor."""
    build, has_sizes = masking_utils.sdpa_mask, given.keys() >= _SIZES
    if not takes_sdpa_masks(type(given.get("config"))):
        build, given = masking_utils.eager_mask, {**given, "allow_is_bidirectional_skip": False}
    elif not (has_sizes and _may_imply_causality(**given)):
        given["allow_is_causal_skip"] = False
    mask: Tensor | None
    # An argument that a new release has added may change the mask, so no pattern can stand for it.
    is_understood = has_sizes and not unknown and given.keys() <= _UNDERSTOOD
    if not is_compiling() and is_of_a_step(given):
        window, is_known = _window_of(given.get("mask_function"), given.get("local_size"))
        return step_mask(given, window, is_known and is_understood)
    if not is_compiling() and graph_recording() and given.get("attention_mask") is not None:
        given.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)  # they read it
    if not is_understood or _is_opaque(given.get("attention_mask"), given.get("device", "cpu")):
        with contextlib.nullcontext() if is_traced() else torch.inference_mode(False):
            mask = build(*unknown, **given)
        return mask
    if isinstance(given.get("q_offset"), Tensor) and build is masking_utils.sdpa_mask:
        given["q_offset"] = _read_if_stock_would(**given)
    with torch.inference_mode(False):
        pattern = _pattern(**given)
        long = build is masking_utils.sdpa_mask and given["q_length"] > _BAND_ROWS
        if long and pattern and pattern.documents:
            mask = _blocks(pattern, given)
        elif long and pattern and _is_narrow(pattern):
            mask = _band(pattern, given)
        else:
            mask = build(**given)
            has_tail = pattern is not None and pattern.keys < given["kv_length"]
            if mask is not None and (mask.shape[2] == 1 or has_tail):
                mask = mask.contiguous()  # or generate() would, and the copy would have no note
        if mask is not None and pattern and pattern.padding is not None:
            pattern = pattern._replace(padding=pattern.padding.clone())  # the caller's may change
    if mask is not None and pattern:
        attach_note(base_of(mask), (pattern, _layout(mask)))
    return mask


def pattern_of(mask: Tensor, queries: int, keys: int) -> Pattern | None:
    """What `make_mask` knew of this mask, or of the one whose last rows it is."""
    if is_traced() or mask.requires_grad or mask.shape[2:] != (queries, keys):
        return None
    note = note_on(base_of(mask))
    if not isinstance(note, tuple) or not isinstance(note[0], Pattern) or note[1] != _layout(mask):
        return None
    return note[0]


def _is_opaque(padding: Tensor | None, device: Any) -> bool:
    if is_traced() or is_tracing(padding):
        return True
    if graph_recording():
        return False
    return not may_wait_for(torch.empty(0, device=device) if padding is None else padding)


def _read_if_stock_would(
    *,
    q_offset: Tensor,
    q_length: int,
    kv_length: int,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    **_: Any,
) -> int | Tensor:
    """A static cache keeps it on the device. transformers reads it to see if it needs a mask."""
    may_skip = allow_is_causal_skip and (local_size is None or kv_length < local_size)
    is_read = may_skip and q_length not in (1, kv_length) and q_offset.numel() == 1
    return int(q_offset) if is_read else q_offset


def _may_imply_causality(*, q_length: int, kv_length: int, config: Any = None, **_: Any) -> bool:
    """Not where the layers may call themselves bidirectional: eager goes by the mask alone."""
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    encoder = getattr(config, "is_decoder", None) is False and q_length < kv_length  # static cache
    return q_length == 1 or not (bidirectional or encoder or needs_causal_masks(type(config)))


def _layout(mask: Tensor) -> tuple[Any, ...]:
    """All that stays the same when leading rows are dropped."""
    (batch, heads, rows, keys), strides = mask.shape, mask.stride()
    return mask.dtype, batch, heads, keys, strides, mask.storage_offset() + rows * strides[2]


def _is_narrow(pattern: Pattern) -> bool:
    return pattern.window is not None and pattern.keys > pattern.window[0] + _BAND_ROWS


def _blocks(pattern: Pattern, given: dict[str, Any]) -> Tensor:
    """The mask of documents that share rows, at the cost of the blocks on its diagonal."""
    assert pattern.documents is not None
    shape = (given["batch_size"], 1, pattern.keys, pattern.keys)
    mask = _untouched_zeros(shape, torch.device(given.get("device", "cpu")))
    longest = pattern.documents.keys.max_seqlen
    block = mask.new_ones(longest, longest)
    if pattern.causal:
        block.tril_()
    if pattern.window:
        block.triu_(-pattern.window[0])
    start = 0
    for length in pattern.documents.keys.seqlens:
        row, first = divmod(start, pattern.keys)
        mask[row, 0, first : first + length, first : first + length] = block[:length, :length]
        start += length
    return mask


def _band(pattern: Pattern, given: dict[str, Any]) -> Tensor:
    """A sliding window's mask, at the cost of its band: all else is zeros that are not written."""
    assert pattern.window is not None
    queries, batch = given["q_length"], given["batch_size"]
    shape = (1 if pattern.padding is None else batch, 1, queries, given["kv_length"])
    mask = _untouched_zeros(shape, torch.device(given.get("device", "cpu")))
    kv_offset = given.get("kv_offset", 0)
    for top in range(0, queries, _BAND_ROWS):
        rows, diagonal = min(_BAND_ROWS, queries - top), top + pattern.keys - queries
        first, end = max(diagonal - pattern.window[0], 0), diagonal + rows
        part = dict(given, batch_size=shape[0], q_length=rows, kv_length=end - first)
        part.update(q_offset=kv_offset + diagonal, kv_offset=kv_offset + first)
        part.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        if pattern.padding is None:
            part["attention_mask"] = None
        mask[:, :, top : top + rows, first:end] = masking_utils.sdpa_mask(**part)
    return mask.expand(batch, -1, -1, -1)


def _untouched_zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """On a CPU, fresh pages from the system: they take time and memory only once written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=torch.bool, device=device)
    pages = mmap.mmap(-1, math.prod(shape), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.bool).view(shape)


def _pattern(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    """None for chunks, overlays and whatever else is not recognised, or not without a wait."""
    is_known = not isinstance(q_offset, Tensor) or (q_offset.numel() == 1 and is_on_host(q_offset))
    if not is_known and mask_function is not masking_utils.bidirectional_mask_function:
        return None
    mask_function, documents = _without_packing(mask_function)
    if documents and (attention_mask is not None or q_offset or kv_offset or q_length != kv_length):
        return None
    causal = mask_function is not masking_utils.bidirectional_mask_function
    window, is_plain = _window_of(mask_function, local_size)
    if not is_plain:
        return None
    keys = int(q_offset) + q_length - kv_offset if causal else kv_length
    if not (q_length if causal else 1) <= keys <= kv_length:
        return None
    padding = None
    if attention_mask is not None:
        real = attention_mask[:, kv_offset : kv_offset + keys]
        if real.shape[1] != keys or real.dtype != torch.bool:
            return None
        padding = None if is_on_host(real) and real.all() else real[:, None, None, :]
    return Pattern(keys, causal, window, padding, documents)


def _window_of(function: Any, size: int | None) -> tuple[tuple[int, int] | None, bool]:
    """Its sliding window, and whether it is no more than causal, bidirectional or that window."""
    if function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return None, True
    sliding = masking_utils.sliding_window_causal_mask_function
    is_window = size and _same_function(function, sliding(size))
    return ((size - 1, 0), True) if size and is_window else (None, False)


def _without_packing(function: Any) -> tuple[Any, Documents | None]:
    """The function within each document, and the documents, if position ids restart in a row."""
    parts = _closure(function).get("mask_functions") or (None,)
    inner, numbers = _closure(parts[0]), _closure(parts[-1]).get("packed_sequence_mask")
    within, positions = inner.get("mask_function"), inner.get("position_ids")
    if within is None or not isinstance(positions, Tensor) or is_tracing(positions):
        return function, None
    if not isinstance(numbers, Tensor) or numbers.shape != positions.shape:
        return function, None
    expected = masking_utils.and_masks(
        masking_utils.remap_positions_for_packed_sequence(within, positions),
        masking_utils.packed_sequence_mask_function(numbers),
    )
    if not _same_function(function, expected):
        return function, None
    # This waits for the device, but transformers has just done so to find the numbers.
    restarts = positions.diff() != 1
    rows = restarts.long().where(numbers.diff() == restarts, -1).tolist()
    if any(-1 in row for row in rows):  # the numbers say something else than the positions
        return function, None
    info = SeqLenInfo.from_lengths([length for row in rows for length in _runs(row)])
    info._on(positions.device)
    return within, Documents(info, info)


def _runs(restarts: list[int]) -> list[int]:
    """The lengths in a row, given whether each token after the first starts a document."""
    edges = [0, *itertools.compress(itertools.count(1), restarts), len(restarts) + 1]
    return [end - start for start, end in itertools.pairwise(edges)]


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _same_function(first: Any, second: Any) -> bool:
    """Whether two closures have the same code, over the same values."""
    if isinstance(second, tuple):
        alike = isinstance(first, tuple) and len(first) == len(second)
        return alike and all(map(_same_function, first, second))
    if first is second:
        return True
    if isinstance(second, Tensor):
        return False
    if not callable(second):
        return type(first) is type(second) and bool(first == second)
    if getattr(first, "__code__", None) is not second.__code__:
        return False
    cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (first, second))
    return _same_function(*cells)
