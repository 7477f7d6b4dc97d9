"""`latent_attention`: attention on the compressed cache of DeepSeek's kind. Feature: quantized."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    Finite,
    check_broadcast,
    check_dtype,
)
from kernel_loader.extensions.core.autocast import Casts
from kernel_loader.extensions.core.call import Facts, Growth
from kernel_loader.extensions.core.indices import check_values
from kernel_loader.extensions.core.rows import widened
from kernel_loader.extensions.ops.attention import LATENT_ATTENTION
from kernel_loader.extensions.ops.attention.options import AnyWindow, Window, score_features
from kernel_loader.extensions.shared.blocks.formats import FLOATS, NUMBERS
from kernel_loader.extensions.shared.blocks.product import Weight, floats_or_blocks
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight


@LATENT_ATTENTION.reference
def latent_attention(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Annotated[Weight, floats_or_blocks],
    *,
    cu_seqlens: Tensor | None = None,
    attn_mask: Tensor | None = None,
    scale: Finite | None = None,
    causal: bool = False,
    window: AnyWindow | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of a few queries to DeepSeek's compressed cache, which is not expanded.

    `q` is `(B, Sq, H, Dk + R)`, `latent` is `(B, Sk, rank)` and `rope` is `(B, Sk, R)`. `weight` is
    `(H * (Dk + Dv), rank)`, and may be quantized. A head's key is its first `Dk` outputs, followed
    by `rope`. Its value is the other `Dv`. `cu_seqlens` holds int32 running totals of the keys that
    each row uses. The other options are those of `flash_attention`.
    """
    (batch, queries, heads, dim), keys, wide = q.shape, latent.shape[1], widened(q)
    matrix = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    by_head, key_dim = matrix.to(wide.dtype).unflatten(0, (heads, -1)), dim - rope.shape[2]
    lengths = latent.new_ones(batch, keys, dtype=torch.int32).sum(1)
    if cu_seqlens is not None:
        lengths = cu_seqlens.diff()
        message = "cu_seqlens gives a length that is negative, or more than latent has"
        check_values((lengths >= 0) & (lengths <= keys), message)
    behind = lengths[:, None] - torch.arange(keys, device=q.device)
    whole = torch.cat([latent, rope], 2).to(wide.dtype).where(behind[..., None] > 0, 0)
    absorbed = torch.einsum("bqhd,hdr->bqhr", wide[..., :key_dim], by_head[:, :key_dim])
    scores = torch.einsum("bqhr,bkr->bhqk", torch.cat([absorbed, wide[..., key_dim:]], 3), whole)
    scores = scores * (dim**-0.5 if scale is None else scale)

    behind = behind[:, None, None]
    distance = behind - torch.arange(queries, 0, -1, device=q.device)[:, None]
    left, right = _sides(causal, window)
    seen = behind > 0
    for side, reach in ((left, distance), (right, -distance)):
        seen = seen & (reach <= side) if side >= 0 else seen
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    scores = scores.where(seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.to(wide.dtype).expand(batch, queries, 1, -1).permute(0, 3, 1, 2)], 3
        )
    is_blind = (scores == -torch.inf).all(3, keepdim=True)
    weights = F.softmax(scores.where(~is_blind, 0), 3).where(~is_blind, 0)[..., :keys]
    mixed = torch.einsum("bhqk,bkr->bqhr", weights, whole[..., : latent.shape[2]])
    return torch.einsum("bqhr,hdr->bqhd", mixed, by_head[:, key_dim:]).to(q.dtype)


def _sides(causal: bool, window: Any) -> Window:
    left, right = window or (-1, -1)
    return left, 0 if causal else right


@LATENT_ATTENTION.autocast
def _query_to_the_cache(latent: Tensor) -> Casts:
    return {"q": latent.dtype} if latent.dtype in FLOAT_DTYPES else {}


@LATENT_ATTENTION.check
def _check(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Weight,
    cu_seqlens: Tensor | None,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
) -> Facts:
    check_dtype("q", q, FLOAT_DTYPES)
    is_quantized = isinstance(weight, QuantizedWeight)
    for name, other in (("latent", latent), ("rope", rope), ("weight", weight)):
        if not isinstance(other, QuantizedWeight):
            check_dtype(name, other, (q.dtype,))
    if q.dim() != 4 or 0 in q.shape[2:]:
        raise ValueError(f"q has shape {tuple(q.shape)}, needs (B, Sq, H, D) with H and D above 0")
    batch, queries, heads, dim = q.shape
    if latent.dim() != 3 or latent.shape[0] != batch:
        raise ValueError(f"latent has shape {tuple(latent.shape)}, needs ({batch}, Sk, rank)")
    _, keys, rank = latent.shape
    if rope.dim() != 3 or rope.shape[:2] != (batch, keys) or rope.shape[2] > dim:
        raise ValueError(
            f"rope has shape {tuple(rope.shape)}, needs ({batch}, {keys}, R), R <= {dim}"
        )
    shape, key_dim = tuple(weight.shape), dim - rope.shape[2]
    if len(shape) != 2 or shape[1] != rank or shape[0] % heads or shape[0] <= heads * key_dim:
        raise ValueError(f"weight has shape {shape}, needs ({heads} * ({key_dim} + Dv), {rank})")
    if weight.device != q.device:
        raise ValueError(f"weight is on {weight.device}, but q is on {q.device}")
    if cu_seqlens is not None:
        check_dtype("cu_seqlens", cu_seqlens, (torch.int32,))
        if cu_seqlens.shape != (batch + 1,):
            raise ValueError(
                f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, needs ({batch + 1},)"
            )
    growing = {"latent": 1, "rope": 1}  # each decoded token must not need a plan of its own
    if attn_mask is not None:
        check_dtype("attn_mask", attn_mask, (torch.bool, q.dtype, torch.float32))
        check_broadcast("attn_mask", attn_mask, (batch, heads, queries, keys), "(B, H, Sq, Sk)")
        growing |= {"attn_mask": -1} if attn_mask.shape[-1:] == (keys,) else {}
    features = ["quantized"] * is_quantized + score_features(batch, heads, None, None, None, sinks)
    growth = None if is_compiling() or keys < 2 else Growth(growing, 2, 2**62)
    return Facts(features, None if is_compiling() else "decode", growth=growth)


@LATENT_ATTENTION.steps
def _attend(
    kernels: Any,
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Weight,
    cu_seqlens: Tensor | None,
    attn_mask: Tensor | None,
    scale: float | None,
    causal: bool,
    window: Window | None,
    sinks: Tensor | None,
) -> Tensor:
    (_, _, heads, dim), stored = q.shape, (weight, FLOATS)
    if isinstance(weight, QuantizedWeight):
        stored = weight._packed, NUMBERS[weight.format]
    if attn_mask is not None and attn_mask.dim() < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
    out: Tensor = kernels.forward(
        q, latent, rope, *stored, cu_seqlens, attn_mask, None if sinks is None else sinks.float(),
        *_sides(causal, window), dim**-0.5 if scale is None else scale,
        weight.shape[0] // heads - dim + rope.shape[2],
    )[0]  # fmt: skip
    return out


@LATENT_ATTENTION.outputs("out")
def _output(
    q: Tensor, latent: Tensor, rope: Tensor, weight: Tensor, format: int,
    starts: Tensor | None, mask: Tensor | None, sinks: Tensor | None,
    left: int, right: int, scale: float, value_dim: int,
) -> Tensor:  # fmt: skip
    return q.new_empty(*q.shape[:3], value_dim)
