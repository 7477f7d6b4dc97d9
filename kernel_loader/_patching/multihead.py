"""`torch.nn.MultiheadAttention` on our products and attention, with float or quantized weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._patching.functions import linear_in_blocks_too
from kernel_loader._patching.products import is_plain_inference, product
from kernel_loader._patching.routing import attend_for
from kernel_loader.extensions.core.torch_private import jit_tracing
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, layer_check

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
    is_traced = not is_dynamo_compiling() and jit_tracing()
    if is_traced or not fits(self, query, key, value, key_padding_mask, attn_mask, is_causal):
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        return STOCK(self, query, key, value, *options)
    if is_causal and _may_ignore_hint(self, query, key, value, attn_mask):
        is_causal = False
    inference = is_plain_inference(query)
    q, k, v = (by_heads(self, x) for x in projections(self, query, key, value, inference))
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else merged_mask(attn_mask, key_padding_mask, q)
    k, v, mask = _with_extra_keys(self, k, v, mask)
    dropout, weights = self.dropout if self.training else 0.0, None
    if need_weights:
        scores = (q * math.sqrt(1 / q.shape[-1])) @ k.transpose(-2, -1)
        weights = (scores if mask is None else scores + _as_bias(mask, scores)).softmax(-1)
        weights = F.dropout(weights, dropout) if dropout > 0 else weights
        out = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if query.dim() == 3 else weights.squeeze(0)
    else:
        out = attend_for(self, q, k, v, mask, dropout, is_causal)
    out = by_tokens(self, out, query.dim())
    return applied(out, self.out_proj.weight, self.out_proj.bias, inference), weights


@layer_check
def fits(layer: Any, query: Any, key: Any, value: Any, padding: Any, mask: Any, hint: Any) -> bool:
    """Whether the call is a valid one on plain tensors. The stock code judges any other."""
    for x in (query, key, value):
        if not (is_plain(x) and x.dtype in NARROW_DTYPES and x.dim() == query.dim() and x.numel()):
            return False
    if query.dim() not in (2, 3) or key.shape[:-1] != value.shape[:-1]:
        return False
    if (query.shape[-1], key.shape[-1], value.shape[-1]) != (
        layer.embed_dim,
        layer.kdim,
        layer.vdim,
    ):
        return False
    if (layer.bias_k is None) != (layer.bias_v is None) or layer.embed_dim % layer.num_heads:
        return False
    along = 1 if layer.batch_first and query.dim() == 3 else 0
    queries, keys = query.shape[along], key.shape[along]
    batch = (query.shape[1 - along],) if query.dim() == 3 else ()
    if type(hint) is not bool or (hint and mask is None):
        return False
    if batch and key.shape[1 - along] != batch[0]:
        return False
    rows = layer.num_heads * (batch[0] if batch else 1)
    return _is_mask(padding, query, (*batch, keys)) and _is_mask(
        mask, query, (queries, keys), (rows, queries, keys)
    )


def projections(layer: Any, query: Any, key: Any, value: Any, inference: bool) -> Any:
    width, bias = layer.embed_dim, layer.in_proj_bias
    biases = (None, None, None) if bias is None else bias.chunk(3)
    if not layer._qkv_same_embed_dim:
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    elif query is key and key is value:
        return applied(query, layer.in_proj_weight, bias, inference).chunk(3, -1)
    else:
        joint = layer.in_proj_weight
        weights = (joint[:width], joint[width : 2 * width], joint[2 * width :])
    operands = zip((query, key, value), weights, biases, strict=True)
    return [applied(x, weight, own, inference) for x, weight, own in operands]


def applied(x: Tensor, weight: Any, bias: Any, inference: bool) -> Tensor:
    out = product(x, weight, bias) if inference else None
    return linear_in_blocks_too(x, weight, bias) if out is None else out


def by_heads(layer: Any, x: Tensor) -> Tensor:
    """A view of a projection as `(B, H, S, D)`."""
    x = x.view(*x.shape[:-1], layer.num_heads, -1)
    if x.dim() == 3:
        return x.transpose(0, 1).unsqueeze(0)
    return x.transpose(1, 2) if layer.batch_first else x.permute(1, 2, 0, 3)


def by_tokens(layer: Any, x: Tensor, rank: int) -> Tensor:
    """Undoes `by_heads`."""
    if rank == 2:
        return x.squeeze(0).transpose(0, 1).flatten(-2)
    return (x.transpose(1, 2) if layer.batch_first else x.permute(2, 0, 1, 3)).flatten(-2)


def merged_mask(mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    """As SDPA takes it, for which True means that a key is seen."""
    batch, heads = q.shape[:2]
    if mask is not None and mask.dim() == 3:
        mask = mask.reshape(batch, heads, *mask.shape[1:])
    padding = None if padding is None else padding.reshape(batch, 1, 1, -1)
    found = [~m if m.dtype is torch.bool else m for m in (mask, padding) if m is not None]
    if len(found) < 2:
        return found[0] if found else None
    if found[0].dtype is torch.bool and found[1].dtype is torch.bool:
        return found[0] & found[1]
    return _as_bias(found[0], q) + _as_bias(found[1], q)


def _as_bias(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(~mask, -math.inf)


def _is_mask(mask: Any, query: Tensor, *shapes: tuple[int, ...]) -> bool:
    if mask is None:
        return True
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
    keys, values, one = [k], [v], (*k.shape[:2], 1, k.shape[3])
    if layer.bias_k is not None:
        keys.append(layer.bias_k.to(k.dtype).view(1, *one[1:]).expand(one))
        values.append(layer.bias_v.to(v.dtype).view(1, *one[1:]).expand(one))
    if layer.add_zero_attn:
        keys.append(k.new_zeros(one))
        values.append(v.new_zeros(one))
    if mask is not None:
        mask = F.pad(mask, (0, len(keys) - 1), value=int(mask.dtype is torch.bool))
    return torch.cat(keys, 2), torch.cat(values, 2), mask
