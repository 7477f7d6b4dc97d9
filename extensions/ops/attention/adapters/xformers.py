"""Attention through xformers' memory_efficient_attention."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.ops.attention.adapters.adapting import (
    blind_queries,
    repeat_heads,
    zeros_in_graph,
)
from kernel_loader.extensions.ops.attention.adapters.pieces import attend_in_pieces
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import (
    VendorInputs,
    aligned,
    vendor_inputs,
)
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.unpad import (
    Packing,
    Sequences,
    attend_dense_or_packed,
    band,
    row_runs,
    scatter_rows,
)


def load_attention() -> Callable[..., Any]:
    ops = importlib.import_module("xformers.ops")
    try:
        kernel = ops.memory_efficient_attention
    except AttributeError as error:  # from 0.0.36 the import succeeds though that of mslk failed
        reason = f"xformers has no attention: {error}"
        fix = "reinstall xformers and mslk from PyTorch's package index"
        raise RefusalError(Refusal(reason, fix, broken=True)) from error
    biases = importlib.import_module("xformers.ops.fmha.attn_bias")
    return functools.partial(attend_dense_or_packed, functools.partial(_attend, kernel, biases))


def _attend(
    kernel: Callable[..., Tensor],
    biases: ModuleType,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    *,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> tuple[Tensor, None]:
    """Its kernels do not promise zeros for a query with no key, so such queries are left out."""
    inputs = vendor_inputs(q, k, v, scale, dropout_p, one_size=False)
    reach = band(causal, window)[0] + 1  # xformers counts the diagonal; 0 is unbounded
    if packing is not None:
        return _attend_packed(kernel, biases, inputs, packing, causal, reach), None
    bias = biases.LowerTriangularFromBottomRightMask() if causal else None
    if bias is not None and reach:
        bias = bias.make_local_attention(reach)
    blind = blind_queries(q.shape[1], k.shape[1], band(causal, window))
    out = _run(kernel, inputs, inputs.q[:, blind:], inputs.k, inputs.v, bias)
    return torch.nn.functional.pad(out, (0, 0, 0, 0, blind, 0)) if blind else out, None


def _attend_packed(
    kernel: Callable[..., Tensor],
    biases: ModuleType,
    inputs: VendorInputs,
    packing: Packing,
    causal: bool,
    reach: int,
) -> Tensor:
    q, k, v = inputs[:3]
    pairs = list(zip(packing[0].lengths, packing[1].lengths, strict=True))
    kept_q = [min(rows, keys) if causal or not keys else rows for rows, keys in pairs]
    kept_k = [keys if rows else 0 for rows, keys in pairs]
    if not any(kept_q):
        return inputs.finish(zeros_in_graph(q, k, v))
    if (rows_q := _last_rows(packing[0], kept_q)) is not None:
        q = q[rows_q]
    if (rows_k := _last_rows(packing[1], kept_k)) is not None:
        k, v = k[rows_k], v[rows_k]
    bias = biases.BlockDiagonalMask.from_seqlens(
        list(filter(None, kept_q)), list(filter(None, kept_k)), device=q.device
    )
    if reach:
        bias = bias.make_local_attention_from_bottomright(reach)
    elif causal:
        bias = bias.make_causal_from_bottomright()
    out = _run(kernel, inputs, q[None], k[None], v[None], bias)[0]
    return out if rows_q is None else scatter_rows(out, rows_q, len(inputs.q))


def _last_rows(sequences: Sequences, kept: Sequence[int]) -> Tensor | None:
    """The last `kept[n]` rows of each sequence, or None if that is all of them."""
    if list(kept) == list(sequences.lengths):
        return None
    lengths = torch.tensor(kept, device=sequences.starts.device)
    return row_runs(sequences.starts[1:] - lengths, lengths, sum(kept))


def _run(
    kernel: Callable[..., Tensor], inputs: VendorInputs, q: Tensor, k: Tensor, v: Tensor, bias: Any
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
        return _run_piece(kernel, inputs, q, k, v, bias)

    return attend_in_pieces(attend, q, k, v, None, causal=False, drops=False)


def _run_piece(
    kernel: Callable[..., Tensor], inputs: VendorInputs, q: Tensor, k: Tensor, v: Tensor, bias: Any
) -> Tensor:
    group = q.shape[2] // k.shape[2]
    if not torch.is_grad_enabled():  # xformers asks the tensors alone whether to prepare backward
        q, k, v = q.detach(), k.detach(), v.detach()
    if q.requires_grad or k.requires_grad or v.requires_grad or inputs.dropout_p:
        k, v = (aligned(repeat_heads(x, q.shape[2])) for x in (k, v))
    elif group > 1:  # the five-dimensional form copies nothing, but is for inference
        q = q.unflatten(2, (-1, group))
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1) for x in (k, v))
    out = kernel(q, k, v, attn_bias=bias, p=inputs.dropout_p, scale=inputs.scale)
    return inputs.finish(out.flatten(2, -2))
