"""torch's attention as a user would call it, for benchmarks. Masks are prepared untimed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernel_loader.extensions.ops.attention.dense import Geometry
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    window: Window | None = None,
) -> Callable[[], Tensor]:
    if window is not None:
        attn_mask, causal = (
            Geometry(q.shape[1], k.shape[1], q.device).visible(causal, window),
            False,
        )
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return lambda: scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, causal, enable_gqa=grouped
    ).transpose(1, 2)


def sdpa_folded(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """For one query: a group's heads pass as rows, so that K and V are read once."""
    rows = q.view(len(q), k.shape[2], -1, q.shape[3])
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    return lambda: scaled_dot_product_attention(rows, k, v).reshape(q.shape)


def sdpa_padded(
    q: Tensor, k: Tensor, v: Tensor, seq_len_info_q: SeqLenInfo
) -> Callable[[], Tensor]:
    """For packed sequences: the padded batch with its mask. Dropping the padding is timed."""
    lengths = list(seq_len_info_q.seqlens)
    padded = [torch.nn.utils.rnn.pad_sequence(list(x.split(lengths)), True) for x in (q, k, v)]
    real = (
        torch.arange(max(lengths), device=q.device)
        < q.new_tensor(lengths, dtype=torch.int64)[:, None]
    )
    attend = sdpa(padded[0], padded[1], padded[2], real[:, None, None])
    return lambda: attend()[real]
