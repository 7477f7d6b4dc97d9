"""`torch.nn.MultiheadAttention` on our products and attention, with float or quantized weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from kernel_loader._patching.functions import linear_in_blocks_too
from kernel_loader._patching.products import is_plain_inference, product
from kernel_loader._patching.routing import attend_for, kernel_of
from kernel_loader.extensions.core.modes import watcher
from kernel_loader.extensions.core.torch_private import jit_tracing
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain

STOCK = torch.nn.MultiheadAttention.forward


def forward(
    self: Any,
    query: Any,
    key: Any,
    value: Any,
    key_padding_mask: Any = None,
    need_weights: Any = True,
    attn_mask: Any = None,
    average_attn_weights: Any = True,
    is_causal: Any = False,
) -> Any:
    needs_stock = watcher() or (not is_dynamo_compiling() and jit_tracing())
    if needs_stock or not fits(self, query, key, value, key_padding_mask, attn_mask, is_causal):
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        return STOCK(self, query, key, value, *options)
    if is_causal and _may_ignore_hint(self, query, key, value, attn_mask):
        is_causal = False
    inference = is_plain_inference(query)
    q, k, v = projections(self, query, key, value, inference)
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else merged_mask(attn_mask, key_padding_mask, q)
    k, v, mask = _with_extra_keys(self, k, v, mask)
    dropout, weights = self.dropout if self.training else 0.0, None
    if need_weights:
        out, weights = _with_weights(q, k, v, mask, dropout)
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if query.dim() == 3 else weights.squeeze(0)
    elif inference and not dropout and (not is_causal or q.shape[1] == k.shape[1]):
        out = attended(self, q, k, v, mask, is_causal)
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = attend_for(self, q, k, v, mask, dropout, is_causal).transpose(1, 2)
    return applied(by_tokens(self, out, query.dim()), *output_projection(self), inference), weights


def fits(layer: Any, query: Any, key: Any, value: Any, padding: Any, mask: Any, hint: Any) -> bool:
    """Whether the call is a valid one on plain tensors. The stock code judges any other."""
    for x in (query,) if query is key is value else (query, key, value):
        if not (is_plain(x) and x.dtype in NARROW_DTYPES and x.numel()):
            return False
    shape, keys, values = query.shape, key.shape, value.shape
    if len(shape) not in (2, 3) or len(keys) != len(shape) or keys[:-1] != values[:-1]:
        return False
    if (shape[-1], keys[-1], values[-1]) != (layer.embed_dim, layer.kdim, layer.vdim):
        return False
    if (layer.bias_k is None) != (layer.bias_v is None) or layer.embed_dim % layer.num_heads:
        return False
    if type(hint) is not bool or (hint and mask is None):
        return False
    along = 1 if layer.batch_first and len(shape) == 3 else 0
    batch = (shape[1 - along],) if len(shape) == 3 else ()
    if batch and keys[1 - along] != batch[0]:
        return False
    if padding is not None and not _is_mask(padding, query, (*batch, keys[along])):
        return False
    scores, rows = (shape[along], keys[along]), layer.num_heads * (batch[0] if batch else 1)
    return mask is None or _is_mask(mask, query, scores, (rows, *scores))


def projections(layer: Any, query: Any, key: Any, value: Any, inference: bool) -> Sequence[Tensor]:
    """q, k and v, each as `(B, S, H, D)`."""
    if not layer._qkv_same_embed_dim:
        bias = layer.in_proj_bias
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    else:
        (joint, bias), width = input_projection(layer), layer.embed_dim
        if query is key is value:
            return by_heads(layer, applied(query, joint, bias, inference))
        weights = (joint[:width], joint[width : 2 * width], joint[2 * width :])
    biases = (None, None, None) if bias is None else bias.chunk(3)
    operands = zip((query, key, value), weights, biases, strict=True)
    return [by_heads(layer, applied(*each, inference))[0] for each in operands]


def input_projection(layer: Any) -> tuple[Any, Any]:
    return _member(layer, "in_proj_weight"), _member(layer, "in_proj_bias")


def output_projection(layer: Any) -> tuple[Any, Any]:
    """As torch's code, this reads the child's tensors and does not call it."""
    child = layer._modules["out_proj"]
    return _member(child, "weight"), _member(child, "bias")


def attended(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> Tensor:
    """In inference, which needs none of the drop-in's likeness to torch."""
    out: Tensor = kernel_of(layer)(q, k, v, None, None, mask, 0.0, None, causal)
    return out


def applied(x: Tensor, weight: Any, bias: Any, inference: bool) -> Tensor:
    out = product(x, weight, bias) if inference else None
    return linear_in_blocks_too(x, weight, bias) if out is None else out


def by_heads(layer: Any, x: Tensor) -> Sequence[Tensor]:
    """Views of one projection, or of several side by side, as `(B, S, H, D)`."""
    rows, heads = x.shape[:-1], layer.num_heads
    x = x.view(*(1, *rows)[-2:], -1, heads, layer.embed_dim // heads)
    return (x if layer.batch_first or len(rows) == 1 else x.transpose(0, 1)).unbind(2)


def by_tokens(layer: Any, x: Tensor, rank: int) -> Tensor:
    """Undoes `by_heads`."""
    if rank == 2:
        return x.squeeze(0).flatten(-2)
    return (x if layer.batch_first else x.transpose(0, 1)).flatten(-2)


def merged_mask(mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    """As SDPA takes it, for which True means that a key is seen."""
    if mask is None and padding is None:
        return None
    batch, _, heads, _ = q.shape
    if mask is not None and mask.dim() == 3:
        mask = mask.reshape(batch, heads, *mask.shape[1:])
    padding = None if padding is None else padding.reshape(batch, 1, 1, -1)
    found = [~m if m.dtype is torch.bool else m for m in (mask, padding) if m is not None]
    if len(found) < 2:
        return found[0]
    if found[0].dtype is torch.bool and found[1].dtype is torch.bool:
        return found[0] & found[1]
    return _as_bias(found[0], q) + _as_bias(found[1], q)


def _with_weights(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Any:
    batch, queries, heads, width = q.shape
    q = (q * math.sqrt(1 / width)).transpose(1, 2).flatten(0, 1)
    scores = torch.bmm(q, k.permute(0, 2, 3, 1).flatten(0, 1)).view(batch, heads, queries, -1)
    weights = (scores if mask is None else scores + _as_bias(mask, scores)).softmax(-1)
    weights = F.dropout(weights, dropout) if dropout > 0 else weights
    out = torch.bmm(weights.flatten(0, 1), v.transpose(1, 2).flatten(0, 1))
    return out.view(batch, heads, queries, width).transpose(1, 2), weights


def _member(layer: Any, name: str) -> Any:
    """`Module.__getattr__` is slow."""
    found = layer._parameters.get(name)
    return found if type(found) is Parameter else getattr(layer, name)


def _as_bias(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(~mask, -math.inf)


def _is_mask(mask: Any, query: Tensor, *shapes: tuple[int, ...]) -> bool:
    is_usual = is_plain(mask) and mask.dtype in (torch.bool, query.dtype)
    return is_usual and mask.device == query.device and any(mask.shape == s for s in shapes)


def _may_ignore_hint(layer: Any, query: Any, key: Any, value: Any, mask: Tensor) -> bool:
    """Where torch's fast path may run, which goes by the mask alone."""
    is_own = query is key and key is value and layer.batch_first and mask.dtype is torch.bool
    return bool(is_own and not (layer.training or torch.is_grad_enabled()))


def _with_extra_keys(layer: Any, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
    """Those of `add_bias_kv` and `add_zero_attn`, which every query sees."""
    if layer.bias_k is None and not layer.add_zero_attn:
        return k, v, mask
    keys, values, one = [k], [v], (k.shape[0], 1, *k.shape[2:])
    if layer.bias_k is not None:
        keys.append(layer.bias_k.to(k.dtype).view(1, *one[1:]).expand(one))
        values.append(layer.bias_v.to(v.dtype).view(1, *one[1:]).expand(one))
    if layer.add_zero_attn:
        keys.append(k.new_zeros(one))
        values.append(v.new_zeros(one))
    if mask is not None:
        mask = F.pad(mask, (0, len(keys) - 1), value=int(mask.dtype is torch.bool))
    return torch.cat(keys, 1), torch.cat(values, 1), mask
