"""Each of torch's GPU kernels called directly, and FlexAttention. Masks are prepared untimed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Callable[[], Tensor]:
    trains = q.requires_grad
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend = functools.partial(torch._scaled_dot_product_cudnn_attention, scale=q.shape[3] ** -0.5)
    return lambda: attend(q, k, v, None, trains, 0.0, causal)[0].transpose(1, 2)


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    window: Window | None = None,
    seq_len_info_q: SeqLenInfo | None = None,
) -> Callable[[], Tensor]:
    info = seq_len_info_q
    sizes: tuple[Any, ...] = (None, None, q.shape[1], k.shape[1])
    if info is not None:
        sizes = (info.cu_seqlens, info.cu_seqlens, info.max_seqlen, info.max_seqlen)
    named: dict[str, float] = {"scale": q.shape[-1] ** -0.5}
    if window is not None:
        named.update(window_size_left=window[0], window_size_right=window[1])
    attend = torch.ops.aten._flash_attention_forward.default
    return lambda: attend(q, k, v, *sizes, 0.0, causal, False, **named)[0]


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_len_info_q: SeqLenInfo | None = None,
) -> Callable[[], Tensor]:
    """For causal attention of a sequence on itself."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = q.shape[-3]
    lengths = torch.tensor([length] if seq_len_info_q is None else seq_len_info_q.seqlens)
    owners = torch.repeat_interleave(lengths).to(q.device)

    def is_shown(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        shown = j <= i
        shown = shown if window is None else shown & (i - j <= window[0])
        return shown if seq_len_info_q is None else shown & (owners[i] == owners[j])

    def capped(score: Tensor, *place: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap  # type: ignore[operator]

    blocks = create_block_mask(is_shown, None, None, length, length, str(q.device))
    named: dict[str, Any] = {"block_mask": blocks, "enable_gqa": True}
    named |= {"score_mod": capped} if softcap else {}

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = [x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v)]
        found: Any = flex_attention(*inputs, return_lse=sinks is not None, **named)  # type: ignore[call-overload]
        if sinks is not None:
            found = found[0] * torch.sigmoid(found[1] - sinks[:, None])[..., None].to(q.dtype)
        out: Tensor = found.transpose(1, 2).reshape(q.shape)
        return out

    torch.compiler.reset()  # or it stops compiling after a few rows
    compiled = torch.compile(attend, dynamic=False)
    return lambda: compiled(q, k, v, sinks)
