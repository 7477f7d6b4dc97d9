"""The mask function: transformers' own dense mask, and a cheaper way to say the same."""

import math
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from kernel_loader._mask_notes import attach_note
from kernel_loader.integrations.transformers._families import takes_sdpa_masks

_BAND_ROWS = 256  # of a sliding window's mask, made at a time


class Pattern(NamedTuple):
    """A mask in the kernel's terms, so that no layer has to read `Sq * Sk` entries."""

    keys: int  # those that follow are the empty tail of a static cache
    causal: bool
    window: tuple[int, int] | None
    padding: Tensor | None  # (B, 1, 1, keys)


def make_mask(**given: Any) -> Tensor | None:
    """Models slice, extend and feed back what this returns, so it has to be a real tensor."""
    build = masking_utils.sdpa_mask
    if not takes_sdpa_masks(type(given.get("config"))):
        build, given = masking_utils.eager_mask, {**given, "allow_is_bidirectional_skip": False}
    mask: Tensor | None
    if is_tracing(given.get("attention_mask")) or str(given.get("device")) == "meta":
        mask = build(**given)
        return mask
    pattern = _pattern(**given)
    with torch.inference_mode(False):
        if build is masking_utils.sdpa_mask and pattern and _is_narrow(pattern, given["q_length"]):
            mask = _band(pattern, given)
        else:
            mask = build(**given)
        if mask is not None and mask.shape[2] == 1:
            mask = mask.contiguous()  # or generate() would, and the copy would have no note
    if mask is not None and pattern:
        attach_note(mask, pattern)
    return mask


def _is_narrow(pattern: Pattern, queries: int) -> bool:
    window = pattern.window
    return window is not None and queries > _BAND_ROWS and pattern.keys > window[0] + _BAND_ROWS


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
    q_length: int | None = None,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    """None for packing, chunks, overlays and whatever else is not recognised."""
    if q_length is None or (isinstance(q_offset, Tensor) and q_offset.numel() != 1):
        return None
    causal, window = mask_function is not masking_utils.bidirectional_mask_function, None
    if causal and mask_function is not masking_utils.causal_mask_function:
        sliding = masking_utils.sliding_window_causal_mask_function
        if not local_size or not _same_function(mask_function, sliding(local_size)):
            return None
        window = (local_size - 1, 0)
    keys = int(q_offset) + q_length - kv_offset if causal else kv_length
    if not (q_length if causal else 1) <= keys <= kv_length:
        return None
    padding = None
    if attention_mask is not None:
        real = attention_mask[:, kv_offset : kv_offset + keys]
        if real.shape[1] != keys or real.dtype != torch.bool:
            return None
        padding = None if real.all() else real[:, None, None, :].clone()
    return Pattern(keys, causal, window, padding)


def _same_function(first: Any, second: Any) -> bool:
    """Whether two closures have the same code, over the same values."""
    if isinstance(second, tuple):
        alike = isinstance(first, tuple) and len(first) == len(second)
        return alike and all(map(_same_function, first, second))
    if not callable(second):
        return type(first) is type(second) and bool(first == second)
    if getattr(first, "__code__", None) is not second.__code__:
        return False
    cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (first, second))
    return _same_function(*cells)
