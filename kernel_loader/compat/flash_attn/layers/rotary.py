"""Rotary position embeddings, with the names and arguments of `flash_attn.layers.rotary`."""

from typing import Any

import torch
from torch import Tensor, nn

from kernel_loader._dispatch.ops import kernel
from kernel_loader.compat._arguments import check_tensors
from kernel_loader.compat.flash_attn._in_place import overwritten
from kernel_loader.compat.flash_attn._pages import sequences_and_positions
from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype, whole_number
from kernel_loader.extensions.core.waiting import check_without_waiting

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair `(a, b)` of the last dimension as `(-b, a)`."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """In plain torch, by tables of `(S, R/2)` or `(B, S, R/2)` that broadcast and promote."""
    axis = -1 if interleaved else -2
    cos, sin = (torch.stack((t, t), axis).flatten(-2)[..., None, :] for t in (cos, sin))
    turning, rest = x.split((cos.shape[-1], x.shape[-1] - cos.shape[-1]), -1)
    return torch.cat((rotate_half(turning, interleaved) * sin + turning * cos, rest), -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate `(B, S, H, D)`, or `(tokens, H, D)` with `cu_seqlens`, by `(positions, R/2)`."""
    check_tensors(("x", "cos", "sin", "cu_seqlens?"), x, cos, sin, cu_seqlens)
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, needs (B, S, H, D), or (tokens, H, D) with cu_seqlens"
        )

    def rotated(x: Tensor) -> Tensor:
        if cu_seqlens is None:
            return _rotated(x, cos, sin, interleaved, _positions(x, seqlen_offsets))
        positions = _packed_positions(x, seqlen_offsets, cu_seqlens)
        return _rotated(x[None], cos, sin, interleaved, positions)[0]

    return overwritten(x, 0, rotated) if inplace else rotated(x)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in `(B, S, 3, H, D)` or in `(B, S, num_heads_q + 2 * Hkv, D)`."""
    check_tensors(("qkv", "cos", "sin", "cos_k?", "sin_k?"), qkv, cos, sin, cos_k, sin_k)
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q_end, k_end = 1, 2
    elif qkv.dim() == 4 and num_heads_q in range(qkv.shape[2] % 2, qkv.shape[2] + 1, 2):
        q_end = whole_number("num_heads_q", num_heads_q)
        k_end = (qkv.shape[2] + q_end) // 2
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "it needs (B, S, 3, H, D) or (B, S, num_heads_q + 2 * Hkv, D)"
        )
    rest = (interleaved, _positions(qkv, seqlen_offsets))

    def rotated(qkv: Tensor) -> Tensor:
        if cos_k is None and sin_k is None:
            return _rotated(qkv[:, :, :k_end], cos, sin, *rest)
        of_keys = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
        q = _rotated(qkv[:, :, :q_end], cos, sin, *rest)
        return torch.cat((q, _rotated(qkv[:, :, q_end:k_end], *of_keys, *rest)), 2)

    return overwritten(qkv, 2, rotated)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in `(B, S, 2, H, D)`."""
    check_tensors(("kv", "cos", "sin"), kv, cos, sin)
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}, needs (B, S, 2, H, D)")
    positions = _positions(kv, seqlen_offsets)
    return overwritten(kv, 2, lambda kv: _rotated(kv[:, :, :1], cos, sin, interleaved, positions))


class RotaryEmbedding(nn.Module):
    """Keeps the tables, which `scale_base` turns into those of xPos.

    Subclasses written for flash-attn use its private members, so these have the same names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate `qkv` in place; or, given `kv`, both that and the queries in `qkv`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is needed at first, if seqlen_offset is a tensor")
        tables = (self._cos_cached, self._sin_cached)
        of_keys = (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *of_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        cos, sin = tables if self.scale is None else of_keys
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        is_alike = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        if is_alike and seqlen <= self._seq_len_cached:
            return
        with torch.inference_mode(False):  # training may follow, and saves them for backward
            is_exact = self.inv_freq.dtype == torch.float32  # `half()` rounds buffers
            frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                gain = self.scale.to(angles) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = ((t / gain).to(dtype) for t in (cos, sin))
                cos, sin = cos * gain, sin * gain
            self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen


def _positions(x: Tensor, offsets: int | Tensor) -> int | Tensor:
    """Each token's row of the tables, or that of the first token of every sequence."""
    offsets = _checked(offsets, x, x.shape[0])
    if isinstance(offsets, Tensor):
        return offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    return offsets


def _packed_positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor) -> Tensor:
    check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, needs (B + 1,)")
    offsets = _checked(offsets, x, cu_seqlens.shape[0] - 1)
    fits = (cu_seqlens.diff() >= 0) & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= x.shape[0])
    check_without_waiting(fits, "cu_seqlens must rise from 0 to at most the number of tokens")
    sequences, positions = sequences_and_positions(cu_seqlens, x.shape[0])
    return (positions + (offsets[sequences] if isinstance(offsets, Tensor) else offsets))[None]


def _checked(offsets: int | Tensor, x: Tensor, batch: int) -> int | Tensor:
    if not isinstance(offsets, Tensor):
        return whole_number("seqlen_offsets", offsets)
    check_tensors(("x", "seqlen_offsets"), x, offsets)
    check_dtype("seqlen_offsets", offsets, INDEX_DTYPES)
    if offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {tuple(offsets.shape)}, needs ({batch},)")
    return offsets


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, positions: int | Tensor
) -> Tensor:
    """Of `(B, S, ..., D)`."""
    if cos.dim() != 2 or cos.shape != sin.shape:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin have shapes {shapes}; both need (positions, R/2)")
    message = "seqlen_offsets and the length reach outside the positions of cos and sin"
    rows: slice | Tensor
    if isinstance(positions, Tensor):
        rows = positions.clamp(0, cos.shape[0] - 1)
        check_without_waiting(rows == positions, message)
    elif 0 <= positions <= cos.shape[0] - x.shape[1]:
        rows = slice(positions, positions + x.shape[1])
    else:
        raise ValueError(message)
    out: Tensor = kernel("rotary_embedding")(x.flatten(2, -2), cos[rows], sin[rows], interleaved)
    return out.reshape(x.shape).to(x.dtype)  # autocast may have widened it
