"""The signature and checks of `flash_attention`; its launches are in `launches`.

A backend gets `(q, k, v)` and, by keyword, only the options that are in use. Among them:
`attn_mask` has four dimensions, `window` is a pair of integers with -1 for unbounded, and either
both `seq_len_info_*` are given or neither is.

Features: causal, bool_mask, float_mask, mask_grad, dropout, window, softcap, alibi, alibi_grad,
sinks, return_lse, packed, padded, gqa, value_dim (Dv differs from D), empty (B, Sq or Sk is 0),
and deterministic (a backward on a GPU or NPU in torch's deterministic mode).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    Finite,
    check_broadcast,
    check_dtype,
    dtype_name,
)
from kernel_loader.extensions.core.autocast import Casts, lower
from kernel_loader.extensions.core.call import Facts, Growth
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.waiting import checks_by_itself
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION, launches  # noqa: F401
from kernel_loader.extensions.ops.attention.options import (
    FEW_KEYS,
    MOST_SEQUENCES,
    AnyWindow,
    attention_size,
    check_heads,
    score_features,
)
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.extensions.shared.softcap import Softcap

# Where some kernels cannot be compiled, or have no deterministic backward.
_MODE_BOUND_DEVICES: tuple[str, ...] = ("cuda", "npu")
_FEW_QUERIES = 128


@FLASH_ATTENTION.reference
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    origin_attn_mask: Tensor | None = None,
    dropout_p: Finite = 0.0,
    scale: Finite | None = None,
    causal: bool | None = False,
    padded: object = None,
    *,
    attn_mask: Tensor | None = None,
    window: AnyWindow | None = None,
    softcap: Softcap | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention for training and prompts.

    `q` is `(B, Sq, H, D)`, `k` is `(B, Sk, Hkv, D)`, `v` is `(B, Sk, Hkv, Dv)`, and the result is
    `(B, Sq, H, Dv)`. `H` is a multiple of `Hkv`. Scores go through the scale, the soft cap, ALiBi
    and the mask, in that order.

    - `scale` multiplies the scores. The default is `1 / sqrt(D)`.
    - `causal` lets query `i` see the keys up to `i + Sk - Sq`, so the last query sees the last key.
      torch's `is_causal` lines up the first ones instead.
    - `window=(left, right)` counts the keys seen on each side of that diagonal. `None` or -1 leaves
      a side open.
    - `attn_mask` broadcasts to `(B, H, Sq, Sk)`. A bool mask keeps what is `True`. A float mask, in
      float32 or the dtype of `q`, is added.
    - `softcap` turns a score `s` into `softcap * tanh(s / softcap)`.
    - `alibi_slopes` is `(H,)` or `(B, H)`. A score loses the slope times its distance from the
      diagonal.
    - `sinks` is `(H,)`. It adds one logit, with no value, to each softmax.
    - `dropout_p` follows `torch.manual_seed`. Each backend drops other weights.
    - `return_lse` also returns each row's log-sum-exp, as float32 `(B, H, Sq)`, with a gradient.
    - `seq_len_info_q` describes a padded batch, whose padding gives zeros. It also describes a
      packed batch of `(tokens, H, D)`, which takes no mask and has an lse of `(H, tokens)`.
      `seq_len_info_kv` defaults to it.
    - `origin_attn_mask` is ColossalAI's name for `attn_mask`. `padded` has no effect.

    A row with no key gives zeros, and an lse of `-inf`. A NaN in an attended query or key comes out
    as NaN. A row that a float mask fills with `finfo.min` is only promised to be finite.
    """
    from kernel_loader.extensions.ops.attention import reference  # a slow import

    return reference.flash_attention(
        *(q, k, v),
        seq_len_info_q=seq_len_info_q,
        seq_len_info_kv=seq_len_info_kv,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
    )


@FLASH_ATTENTION.autocast
def _casts(
    autocast_dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None
) -> Casts:
    is_wide = attn_mask is not None and attn_mask.dtype == torch.float32
    return lower(autocast_dtype, q=q, k=k, v=v, attn_mask=None if is_wide else attn_mask)


@FLASH_ATTENTION.check
def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None,
    seq_len_info_kv: SeqLenInfo | None,
    attn_mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    window: tuple[int, int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> Facts:
    dtype = q.dtype
    if k.dtype is not dtype or v.dtype is not dtype or dtype not in FLOAT_DTYPES:
        check_dtype("q", q, FLOAT_DTYPES)
        name, other = ("k", k) if k.dtype != dtype else ("v", v)
        raise TypeError(f"{name} has dtype {dtype_name(other)}, but q has {dtype_name(q)}")

    features: list[str] = []
    values: dict[str, Any] = {"padded": None}
    whole_rows = seq_len_info_q is None and seq_len_info_kv is None
    if whole_rows:
        batch, queries, keys, heads, dim, value_dim = _sizes(q.shape, k.shape, v.shape, features)
    else:
        batch, queries, keys, heads, dim, value_dim = _add_sequences(
            values, features, q, k, v, seq_len_info_q, seq_len_info_kv
        )
    if attn_mask is not None:
        if "packed" in features:
            raise ValueError("attn_mask cannot be used with packed (3-D) q, k and v")
        check_dtype("attn_mask", attn_mask, (torch.bool, dtype, torch.float32))
        check_broadcast("attn_mask", attn_mask, (batch, heads, queries, keys), "(B, H, Sq, Sk)")
        features.append("bool_mask" if attn_mask.dtype == torch.bool else "float_mask")
        features += ["mask_grad"] * wants_grad(attn_mask)
    if dropout_p != 0:
        if not 0 < dropout_p <= 1:
            raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
        features.append("dropout")
    features += ["causal"] * causal
    features += score_features(batch, heads, window, softcap, alibi_slopes, sinks)
    features += ["return_lse"] * (return_lse or bool(ring_dims(q)))  # blocks are merged by it

    mode_bound, state = q.device.type in _MODE_BOUND_DEVICES, None
    if mode_bound and any([wants_grad(x) for x in (q, k, v, attn_mask, alibi_slopes, sinks)]):
        state = torch.are_deterministic_algorithms_enabled
        features += ["deterministic"] * state()
    size, growth = None, None
    if not is_compiling():
        size = attention_size(queries, keys)
        growth = _growth(keys, attn_mask) if whole_rows and keys > 1 else None
    elif not mode_bound and queries == 1:
        # A graph is fixed to a length of 1 anyway, but only None tells that a call is compiled.
        size = "decode"
    views = {"attn_mask": _four_dims} if attn_mask is not None and attn_mask.dim() < 4 else None
    limits: dict[str, Any] = {"head_dims": (dim, value_dim)}
    if size == "short" and queries > _FEW_QUERIES and q.is_cpu:
        limits["shapes"] = "many_queries"  # finer than the size that `tune` keeps
    elif mode_bound and size is not None and batch > MOST_SEQUENCES:
        limits["shapes"] = "many_sequences"
    return Facts(features, size, limits, values, views, growth, state)


def _tell_other_ranks(error: Exception, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if dims := ring_dims(q := args[0] if args else kwargs.get("q")):
        from kernel_loader.extensions.ops.attention.sharded.peers import Peers

        Peers(q, dims[0]).fail(error)


@FLASH_ATTENTION.sharded(on_error=_tell_other_ranks)
def _run_sharded(*args: Any, **options: Any) -> Any:
    from kernel_loader.extensions.ops.attention.sharded import run_sharded  # a slow import

    return run_sharded(*args, **options)


def ring_dims(q: Any) -> list[int]:
    """The dimensions of a DTensor's mesh along which ranks have different tokens."""
    if type(q).__name__ != "DTensor" or q.dim() != 4:
        return []
    return [i for i, p in enumerate(q.placements) if p.is_shard(1) and q.device_mesh.size(i) > 1]


def _four_dims(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.dim())]


def _growth(keys: int, mask: Tensor | None) -> Growth:
    """Each decoded token adds a key, and must not need a plan of its own."""
    dims = {"k": 1, "v": 1}
    if mask is not None and mask.dim() and mask.shape[-1] == keys:
        dims["attn_mask"] = -1
    return Growth(dims, 2, FEW_KEYS) if keys <= FEW_KEYS else Growth(dims, FEW_KEYS + 1, 2**62)


def _sizes(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], features: list[str]
) -> tuple[int, int, int, int, int, int]:
    """B, Sq, Sk, H, D and Dv, from shapes that must agree."""
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        name, shape = next(pair for pair in (("q", q), ("k", k), ("v", v)) if len(pair[1]) != 4)
        raise ValueError(
            f"{name} has shape {tuple(shape)}; q, k and v must all be (B, S, H, D), "
            "or all (tokens, H, D) with seq_len_info_q"
        )
    batch, queries, heads, dim = q
    k_batch, keys, kv_heads, k_dim = k
    v_batch, values, v_heads, value_dim = v
    if k_batch != batch:
        raise ValueError(f"k has batch size {k_batch}, but q has {batch}")
    if k_dim != dim:
        raise ValueError(f"k has head size {k_dim}, but q has {dim}")
    if v_batch != batch or values != keys or v_heads != kv_heads:
        raise ValueError(
            f"v has batch size, length and heads {tuple(v[:3])}, but k has {tuple(k[:3])}"
        )
    if dim == 0 or value_dim == 0:
        raise ValueError(f"{'q' if dim == 0 else 'v'} has head size 0; it must be at least 1")
    if heads != kv_heads or heads == 0:
        check_heads(heads, kv_heads, "k")
        features.append("gqa")
    if value_dim != dim:
        features.append("value_dim")
    if batch == 0 or queries == 0 or keys == 0:
        features.append("empty")
    return batch, queries, keys, heads, dim, value_dim


def _whole_rows(batch: int, length: int, device: torch.device) -> SeqLenInfo:
    if not (is_compiling() or checks_by_itself(device)):
        return SeqLenInfo.from_lengths([length] * batch)
    # A copy from the host would wait, and cannot be captured.
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device)
    info = SeqLenInfo._unread(rows * length, length)
    if not is_compiling():
        vars(info)["seqlens"] = [length] * batch
    return info


def _add_sequences(
    values: dict[str, Any],
    features: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    info_q: SeqLenInfo | None,
    info_kv: SeqLenInfo | None,
) -> tuple[int, int, int, int, int, int]:
    """Like `_sizes`; for packed inputs, Sq and Sk are the longest sequences."""
    for name, info in (("seq_len_info_q", info_q), ("seq_len_info_kv", info_kv)):
        if info is not None and not isinstance(info, SeqLenInfo):
            raise TypeError(f"{name} must be a SeqLenInfo, not {type(info).__name__}")
    packed = q.dim() == k.dim() == v.dim() == 3
    shapes = [(1, *t.shape) if packed else t.shape for t in (q, k, v)]
    batch, queries, keys, heads, dim, value_dim = _sizes(shapes[0], shapes[1], shapes[2], features)
    if info_q is None or info_kv is None:
        values["derived from"] = q  # a tensor here forbids a plan, which would keep the stand-in
    if info_q is None:
        if packed:
            raise ValueError("seq_len_info_q is needed to delimit packed (3-D) queries")
        info_q = _whole_rows(batch, queries, q.device)
    kv_name = "seq_len_info_q" if info_kv is None else "seq_len_info_kv"
    info_kv = info_q if info_kv is None else info_kv
    if not is_compiling():  # reading the lengths would recompile for each batch; kernels check too
        info_q._check_fits("seq_len_info_q", "q", q.shape)
        info_kv._check_fits(kv_name, "k", k.shape)
    elif packed:  # kernels cannot tell that these tokens must all have a sequence
        for name, info, tokens in (("seq_len_info_q", info_q, q), (kv_name, info_kv, k)):
            if not info._is_unread:
                covered = info.cu_seqlens[-1] >= tokens.shape[0]
                torch._assert_async(covered, f"{name} does not cover the tokens")
    if info_kv.cu_seqlens.shape != info_q.cu_seqlens.shape:
        raise ValueError(
            f"seq_len_info_kv has {len(info_kv.cu_seqlens) - 1} sequences, "
            f"but seq_len_info_q has {len(info_q.cu_seqlens) - 1}"
        )
    values.update(seq_len_info_q=info_q, seq_len_info_kv=info_kv)
    features.append("packed" if packed else "padded")
    if packed:
        batch, queries, keys = len(info_q.cu_seqlens) - 1, info_q.max_seqlen, info_kv.max_seqlen
    return batch, queries, keys, heads, dim, value_dim
