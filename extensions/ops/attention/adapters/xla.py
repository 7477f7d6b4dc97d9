"""Attention through torch_xla's Pallas kernel, on TPUs.

The kernel is silently wrong on lengths that do not fill its blocks, so every size is padded here.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad
from torch_xla.experimental import custom_kernel

from kernel_loader.extensions.ops.attention.adapters.adapting import (
    CAUSAL,
    UNBOUNDED,
    adapt,
    attend_trimmed,
    one_mask,
    open_empty_rows,
    repeat_heads,
    round_up,
    zero_rows,
)
from kernel_loader.extensions.ops.attention.dense import Geometry, attend_padded
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_LANES = 128
_BLOCK, _BACKWARD_QUERY_BLOCK = 512, 1024
_HIDDEN = -1e30  # finite, because the kernel gives NaN for a block of -inf


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return adapt(_attend, q, k, v, **options)


def notes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Iterator[str]:
    found = []

    def ask(q: Tensor, k: Tensor, v: Tensor, ab: Tensor | None, **_: Any) -> Tensor:
        found.append(f"pads to {q.shape[2]} queries and {k.shape[2]} keys")
        if ab is not None:
            found.append(f"must expand the mask to {tuple(ab.shape)}")
        return q

    flash_attention(q, k, v, kernel=ask, **options)
    yield from found


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    **options: Any,
) -> Any:
    if seq_len_info_q is None or seq_len_info_kv is None:
        return attend_trimmed(_attend_whole, q, k, v, **options)
    aligned = seq_len_info_q is seq_len_info_kv or (
        seq_len_info_q.indices is seq_len_info_kv.indices
        and seq_len_info_q.seqlens == seq_len_info_kv.seqlens
    )
    options.update(seq_len_info_q=seq_len_info_q, seq_len_info_kv=seq_len_info_kv)
    aligned = aligned and q.shape[-3] == k.shape[-3]
    return attend_padded(_attend_batch, q, k, v, aligned=aligned, **options)


def _attend_whole(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    geometry = Geometry(q.shape[1], k.shape[1], q.device)
    return _attend_batch(q, k, v, geometry, aligned=True, **options)[0]


def _attend_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    *,
    aligned: bool,
    window: Window,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`aligned` says that the diagonal of the padded batch is that of every sequence."""
    queries, keys = q.shape[1], k.shape[1]
    # The kernel's causality is top-left. Filling a square is wasteful for a few queries.
    causal = window == CAUSAL and aligned and not queries <= _LANES < keys - queries
    only_keys = attn_mask is None or (
        attn_mask.dtype == torch.bool and attn_mask.shape[1] == attn_mask.shape[2] == 1
    )
    if alibi_slopes is not None or not only_keys or not (causal or window == UNBOUNDED):
        mask: Any = one_mask(geometry, q.dtype, window, attn_mask, alibi_slopes)
        mask, empty = open_empty_rows(mask)
        bias = torch.where(mask, 0.0, _HIDDEN) if mask.dtype == torch.bool else mask
        return zero_rows(_kernel(q, k, v, bias=bias, **options), empty), None

    real, empty = geometry.real_k, None
    if attn_mask is not None:
        shown = attn_mask[:, 0, 0].expand(q.shape[0], keys)
        real = shown if real is None else real & shown
    if real is not None:  # a row with no key comes back as the mean of v
        seen = real.to(torch.int32).cumsum(1)  # XLA sums bools as bools
        empty = (seen[:, keys - queries :] if causal else seen[:, -1:])[:, None, :, None] == 0
    if causal:
        q = pad(q, (0, 0, 0, 0, keys - queries, 0))
    out = _kernel(q, k, v, causal=causal, real_keys=real, **options)
    return zero_rows(out[:, -queries:], empty), None


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool = False,
    real_keys: Tensor | None = None,
    bias: Tensor | None = None,
    partition_spec: tuple[Any, ...] | None = None,
    mesh: Any = None,
    kernel: Any = None,
) -> Tensor:
    (batch, queries, heads, dim), (_, keys, _, value_dim) = q.shape, v.shape
    inputs = (q, k, v) if bias is None else (q, k, v, bias)
    backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if backward and not q.requires_grad:  # the kernel's backward fails without q's gradient
        q = q.detach().requires_grad_()

    rows, columns = _length(queries, _BACKWARD_QUERY_BLOCK if backward else _BLOCK), _length(keys)
    if is_compiling():  # its shape rule takes only equal lengths
        rows = columns = _length(max(rows, columns), _BACKWARD_QUERY_BLOCK)
    size = max(dim, value_dim)
    size = size if size <= _LANES else round_up(size, _LANES)
    partition_spec, mesh, batch_shards, head_shards = _sharding(partition_spec, mesh)
    outer = (round_up(batch, batch_shards), round_up(heads, head_shards))

    segments_q = segments_k = None
    if bias is not None:
        # The kernel would scale the bias too, and reads out of bounds if it broadcasts.
        q, scale = q * scale, 1.0
        bias = bias.float().clamp(min=_HIDDEN).expand(batch, heads, queries, keys)
        bias = _grown(pad(bias, (0, columns - keys), value=_HIDDEN), *outer, rows, columns)
    elif real_keys is not None or (columns != keys and not causal):
        if real_keys is None:
            real_keys = torch.ones(batch, keys, dtype=torch.bool, device=q.device)
        segments_k = _grown(real_keys.to(torch.int32), outer[0], columns)
        segments_q = segments_k.new_ones(outer[0], rows)

    out: Tensor = (kernel or custom_kernel.flash_attention)(
        _grown(q.transpose(1, 2), *outer, rows, size),
        *(_grown(repeat_heads(x, heads).transpose(1, 2), *outer, columns, size) for x in (k, v)),
        causal=causal,
        q_segment_ids=segments_q,
        kv_segment_ids=segments_k,
        sm_scale=scale,
        ab=bias,
        partition_spec=partition_spec,
        mesh=mesh,
    )
    return out[:batch, :heads, :queries, :value_dim].transpose(1, 2)


def _length(tokens: int, block: int = _BLOCK) -> int:
    """The least length that the kernel takes, forward and backward."""
    return next((size for size in (_LANES, 256, _BLOCK) if tokens <= size), round_up(tokens, block))


def _grown(x: Tensor, *shape: int) -> Tensor:
    """With zeros at the end of each dimension."""
    missing = [want - have for want, have in zip(shape, x.shape, strict=True)]
    return pad(x, [side for count in reversed(missing) for side in (0, count)])


def _sharding(partition_spec: tuple[Any, ...] | None, mesh: Any) -> tuple[Any, Any, int, int]:
    """The spec and mesh for the kernel, and into how many parts they split the batch and heads."""
    if partition_spec is None:
        return None, None, 1, 1
    mesh = _one_mesh(mesh)
    sizes = mesh.shape()  # by name, or by number if it has no names; the kernel knows only these
    keys = {**dict(enumerate(sizes)), **{key: key for key in sizes}}
    spec, shards = list(partition_spec), [1, 1]
    for dim, entry in enumerate(partition_spec[:2]):
        if entry is None:
            continue
        given = entry if isinstance(entry, tuple) else (entry,)
        if unknown := [axis for axis in given if axis not in keys]:
            raise ValueError(f"partition_spec names the axis {unknown[0]!r}, which the mesh lacks")
        axes = tuple(keys[axis] for axis in given)
        spec[dim] = axes if isinstance(entry, tuple) else axes[0]
        shards[dim] = math.prod(sizes[axis] for axis in axes)
    return tuple(spec), mesh, shards[0], shards[1]


def _one_mesh(given: Any) -> Any:
    """torch_xla's forward pass prefers the global mesh, and its backward pass the given one."""
    from torch_xla.distributed import spmd

    shared = spmd.get_global_mesh()
    if given is None and shared is None:
        raise ValueError("partition_spec needs a mesh: pass mesh=, or call set_global_mesh()")
    if given is not None and shared is not None and str(given) != str(shared):
        raise ValueError(
            f"mesh is {given}, but torch_xla would shard by the global mesh, {shared}; "
            "leave mesh= out, or make it the global one"
        )
    return shared if given is None else given
