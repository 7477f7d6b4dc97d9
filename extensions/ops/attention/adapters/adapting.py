"""Steps that bring a call within reach of a kernel which takes only a mask and a causal flag.

Tensors are in the contract's layout. After `adapt`, causality is the right side of `window`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.ops.attention.dense import Geometry, both
from kernel_loader.extensions.ops.attention.options import Window

Attend = Callable[..., Tensor]
UNBOUNDED, CAUSAL = (-1, -1), (-1, 0)
_SMALLEST_SCALE = 1e-30  # anything less may be zero once a kernel holds it in float32
_FEW_QUERIES = 16
LARGEST_OFFSET = 1024.0  # of a row of a float mask, before the row is moved back to zero

is_exporting = getattr(torch.compiler, "is_exporting", is_compiling)  # torch 2.6 cannot tell


def adapt(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window = UNBOUNDED,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Call `attend` with inputs that are not empty, a positive scale and `dropout_p` below 1."""
    if q.numel() == 0 or k.numel() == 0:
        return zeros_in_graph(q, k, v, options.get("attn_mask"))
    q, scale = positive_scale(q, scale)
    if 0 < dropout_p < 1:
        options["dropout_p"] = dropout_p
    with without_autocast(q.device.type):
        out = attend(q, k, v, scale=scale, window=(window[0], 0) if causal else window, **options)
    return (out * 0 if dropout_p == 1 else out).contiguous()


def positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The same scores. Kernels scale the -inf of hidden keys too, so any other scale gives NaN."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if -_SMALLEST_SCALE < scale < _SMALLEST_SCALE:
        return q * scale, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)


def zeros_in_graph(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """The result when no query has a key. Each input gets a gradient of zeros."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for x in (q, k, v, mask):
        if x is not None and x.requires_grad:
            out = out + x[..., :0].sum().to(q.dtype)
    return out


def blind_queries(queries: int, keys: int, window: Window) -> int:
    """How many leading queries see no key. Every later one sees at least one."""
    if keys == 0:
        return queries
    return queries - keys - window[1] if 0 <= window[1] < queries - keys else 0


def attend_trimmed(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Window,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Call `attend` without the queries, keys and sides of the window that change nothing."""
    left, right = window
    eager = not is_compiling()  # a compiled graph should not depend on the window's length
    blind = blind_queries(q.shape[1], k.shape[1], window)
    unseen = max(k.shape[1] - q.shape[1] - left, 0) if eager and left >= 0 else 0
    if blind or unseen:
        q, k, v = q[:, blind:], k[:, unseen:], v[:, unseen:]
        attn_mask = mask_part(attn_mask, slice(blind, None), slice(unseen, None))
    if eager and left >= k.shape[1] - 1:
        left = -1
    if (eager or right == 0) and right >= q.shape[1] - 1:
        right = -1
    out = attend(q, k, v, window=(left, right), attn_mask=attn_mask, **options)
    return pad(out, (0, 0, 0, 0, blind, 0)) if blind else out


def mask_part(mask: Tensor | None, queries: slice, keys: slice) -> Tensor | None:
    """Dimensions that broadcast are left whole."""
    if mask is None:
        return None
    mask = mask if mask.shape[2] == 1 else mask[:, :, queries]
    return mask if mask.shape[3] == 1 else mask[..., keys]


def one_mask(
    geometry: Geometry,
    dtype: torch.dtype,
    window: Window,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    keys_ahead: int = 0,
) -> Tensor | None:
    """All that changes the scores, as the smallest bool or float mask that can say it.

    `keys_ahead` is how many keys lie past the last query's diagonal, in a block of queries.
    """
    left, right = window
    window = (left + keys_ahead if left >= 0 else -1, right - keys_ahead if right >= 0 else -1)
    visible, bias = geometry.visible(False, window), None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = both(visible, compact(attn_mask))
    elif attn_mask is not None:
        bias = compact(attn_mask)
    if alibi_slopes is not None:
        slopes = alibi_slopes.to(torch.promote_types(dtype, torch.float32))[..., None, None]
        alibi = -slopes * (geometry.distance() - keys_ahead).abs()
        bias = alibi if bias is None else bias + alibi
    if bias is None or visible is None:
        return visible if bias is None else bias
    return torch.where(visible, bias, -torch.inf)


def compact(mask: Tensor) -> Tensor:
    """Undo `expand`, which the next operation would turn into memory."""
    if is_compiling() or mask.requires_grad or 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def open_empty_rows(mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """A mask on which no kernel gives NaN, and the rows for `zero_rows` to clear afterwards.

    A row that hides every key shows them all instead. A row that is far from zero throughout, as
    with `finfo.min`, is moved to zero, which softmax does not notice.
    """
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        return (mask, None) if _surely_none(empty) else (mask | empty, empty)
    top = mask.detach().amax(-1, keepdim=True)
    far, empty = top.abs() > LARGEST_OFFSET, top == -torch.inf
    if _surely_none(far):
        return mask, None
    return (mask - top.masked_fill(~far, 0)).masked_fill(empty, 0), empty


def zero_rows(out: Tensor, empty: Tensor | None) -> Tensor:
    """`empty` is laid out like a mask, with one key."""
    return out if empty is None else out.masked_fill(empty.transpose(1, 2), 0)


def _surely_none(flags: Tensor) -> bool:
    """Looking is free on the CPU; elsewhere it would wait for the device."""
    return flags.is_cpu and is_unobserved([flags]) and not flags.any()


def widen(x: Tensor, head_size: int) -> Tensor:
    """Zeros at the end of a head change no score, and only add zeros to the output."""
    return x if x.shape[-1] == head_size else pad(x, (0, head_size - x.shape[-1]))


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[2] == heads:
        return x
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def has_few_queries(q: Tensor) -> bool:
    """So few that `fold_groups` pays. A compiled graph is fixed to a length of 1 anyway."""
    return q.shape[1] == 1 if is_compiling() else q.shape[1] <= _FEW_QUERIES


def fold_groups(q: Tensor, mask: Tensor | None, kv_heads: int) -> tuple[Tensor, Tensor | None]:
    """A group of heads as the rows of one head, which reads each key once. `q` has heads first."""
    batch, heads, queries, dim = q.shape
    rows = heads // kv_heads * queries
    if mask is not None and (mask.shape[1] > 1 or mask.shape[2] > 1):
        mask = mask.expand(-1, heads if mask.shape[1] > 1 else heads // kv_heads, queries, -1)
        mask = mask.reshape(mask.shape[0], -1, rows, mask.shape[3]).contiguous()
    return q.reshape(batch, kv_heads, rows, dim), mask


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step
