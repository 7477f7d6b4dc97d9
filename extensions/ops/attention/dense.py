"""Options as dense tensors, for backends that take only a mask and a padded batch.

Nothing here reads a tensor's values on the host, so it all traces and works on any device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


def real_tokens(info: SeqLenInfo, width: int, device: torch.device) -> Tensor:
    """The `(B, width)` mask of the real tokens of a padded batch."""
    if (indices := info._on(device)[1]) is None:
        return _leading(info, width, device)
    rows = len(info.cu_seqlens) - 1
    flat = torch.zeros(rows * width, dtype=torch.bool, device=device)
    return flat.index_fill(0, indices.long(), True).view(rows, width)


def _leading(info: SeqLenInfo, width: int, device: torch.device) -> Tensor:
    return torch.arange(width, device=device) < info._on(device)[0].diff()[:, None]


class Geometry(NamedTuple):
    """Which keys each query may see, before any mask of the caller's."""

    queries: int
    keys: int
    device: torch.device
    real_q: Tensor | None = None  # (B, Sq)
    real_k: Tensor | None = None  # (B, Sk)

    def distance(self) -> Tensor:
        """`i + Sk - Sq - j`, counted in real tokens; broadcasts to `(B, H, Sq, Sk)`."""
        if self.real_q is None or self.real_k is None:
            i = torch.arange(self.queries, device=self.device, dtype=torch.int32)
            j = torch.arange(self.keys, device=self.device, dtype=torch.int32)
            return (i[:, None] + (self.keys - self.queries) - j)[None, None]
        from_end_q, from_end_k = (
            real.sum(1, keepdim=True, dtype=torch.int32) - real.cumsum(1, dtype=torch.int32)
            for real in (self.real_q, self.real_k)
        )
        return from_end_k[:, None, None, :] - from_end_q[:, None, :, None]

    def visible(self, causal: bool, window: Window | None) -> Tensor | None:
        """A bool mask that broadcasts to `(B, H, Sq, Sk)`, or None if every key is visible."""
        left, right = window or (-1, -1)
        right = 0 if causal else right
        visible = None
        if left >= 0 or right >= 0:
            distance = self.distance()
            visible = both(
                distance <= left if left >= 0 else None, distance >= -right if right >= 0 else None
            )
        if self.real_q is not None and self.real_k is not None:
            visible = both(visible, self.real_q[:, None, :, None] & self.real_k[:, None, None, :])
        return visible

    def alibi(self, slopes: Tensor, dtype: torch.dtype) -> Tensor:
        return -slopes.to(dtype)[..., None, None] * self.distance().abs()


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def attend_padded(
    attend: Callable[..., tuple[Tensor, Tensor | None]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """Serve any call with `attend(q, k, v, geometry, **options)`, which returns `(out, lse)`.

    `attend` gets 4-D inputs whose padding holds zeros, and must apply `geometry.visible`.
    """
    packed, tokens = q.dim() == 3, q.shape[0]
    real_q = real_k = None
    if seq_len_info_q is not None and seq_len_info_kv is not None:
        if packed:
            real_q = _leading(seq_len_info_q, seq_len_info_q.max_seqlen, q.device)
            real_k = _leading(seq_len_info_kv, seq_len_info_kv.max_seqlen, q.device)
            q, k, v = _unpack(q, real_q), _unpack(k, real_k), _unpack(v, real_k)
        else:
            real_q = real_tokens(seq_len_info_q, q.shape[1], q.device)
            real_k = real_tokens(seq_len_info_kv, k.shape[1], q.device)
        pairs = ((q, real_q), (k, real_k), (v, real_k))
        q, k, v = (x.masked_fill(~real[:, :, None, None], 0) for x, real in pairs)
    out, lse = attend(
        q, k, v, Geometry(q.shape[1], k.shape[1], q.device, real_q, real_k), **options
    )
    if real_q is not None and packed:
        rows = (~real_q.flatten()).to(torch.uint8).argsort(stable=True)[:tokens]
        out = out.flatten(0, 1)[rows]
        lse = None if lse is None else lse.transpose(0, 1).flatten(1)[:, rows]
    elif real_q is not None:
        out = out.masked_fill(~real_q[:, :, None, None], 0)
        lse = None if lse is None else lse.masked_fill(~real_q[:, None, :], -torch.inf)
    return (out, lse) if return_lse else out


def _unpack(packed: Tensor, real: Tensor) -> Tensor:
    """`(tokens, H, D)` as `(B, S, H, D)`; padding repeats a real token."""
    rows = (real.flatten().long().cumsum(0) - 1).clamp(min=0)
    return packed[rows].view(*real.shape, *packed.shape[1:])
