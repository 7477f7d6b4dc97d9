"""The usual call, for callers that know its layout beforehand and so can skip most tests."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.torch_private import may_be_recomputed
from kernel_loader.extensions.ops.attention.adapters import pieces
from kernel_loader.extensions.ops.attention.adapters.adapting import (
    CAUSAL,
    UNBOUNDED,
    positive_scale,
)
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import (
    cudnn_choice,
    efficient,
    kernels,
)
from kernel_loader.extensions.ops.attention.adapters.torch_kernels import SWITCHES, flash_drops
from kernel_loader.extensions.ops.attention.adapters.torch_limits import Reach
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import (
    VECTOR,
    align_gradient,
    aligned,
)
from kernel_loader.extensions.ops.attention.options import attention_size

Function = Callable[..., Any]
_OPTIONS = {"scale", "causal", "attn_mask", "dropout_p"}
_LEAST_SAVED_IN_TRAINING = 4e-5  # seconds of a forward pass; cuDNN's gradient goes through Python
_SEES_RECOMPUTATIONS = torch.__version__ >= "2.8"


class Usual(NamedTuple):
    """A call whose q and options the kernel takes as they are."""

    reach: Reach
    kernel: str  # unless cuDNN serves
    scale: float
    dropout_p: float
    causal: bool
    fits_cudnn: bool


def usual(
    reach: Reach, kernel: str | None, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Usual | None:
    expected = "efficient" if "attn_mask" in options else "flash"
    if kernel != expected or not options.keys() <= _OPTIONS:
        return None
    (_, queries, _, dim), (*steps, column) = q.shape, q.stride()
    scaled, scale = positive_scale(q, options.get("scale"))
    if scaled is not q or dim != v.shape[3] or column != 1 or math.gcd(dim, *steps) % VECTOR:
        return None
    dropout_p, causal = options.get("dropout_p", 0.0), "causal" in options and queries > 1
    fits_cudnn = reach.cudnn and q.dtype.itemsize == 2 and not dropout_p
    is_tiny = attention_size(queries, k.shape[1]) == "tiny"
    return Usual(reach, expected, scale, dropout_p, causal, fits_cudnn and not is_tiny)


def for_plan(call: Usual, general: Function) -> Function:
    """A plan leaves open the tensors' offsets, the keys' length and strides, and the switches."""
    reach, kernel, scale, dropout_p, causal, fits_cudnn = call
    window, is_on = CAUSAL if causal else UNBOUNDED, SWITCHES[kernel]

    def attend(q: Any, k: Any, v: Any, **given: Any) -> Any:
        (k0, k1, k2, k3), (v0, v1, v2, v3) = k.stride(), v.stride()
        offsets = q.storage_offset() | k.storage_offset() | v.storage_offset()
        is_aligned = k3 == v3 == 1 and not (offsets | k0 | k1 | k2 | v0 | v1 | v2) % VECTOR
        if not (is_aligned and is_on()) or (dropout_p and not flash_drops()):
            return general(q, k, v, **given)
        mask, queries, keys = given.get("attn_mask"), q.shape[1], k.shape[1]
        if (
            fits_cudnn
            and (queries == keys or not causal)
            and cudnn_choice.serves_eagerly(reach, q, k, v, mask, causal, False)
        ):
            settings = "cudnn", scale, 0.0, window, queries, keys
            return kernels.forward(q, k, v, mask, None, None, settings)[0].contiguous()
        if mask is None:
            settings = "flash", scale, dropout_p, window, queries, keys
            out = kernels.forward(q, k, v, None, None, None, settings)[0]
        else:
            out = efficient.attend(q, k, v, mask, window, scale, dropout_p)
        if out.requires_grad:
            out.register_hook(align_gradient)
        return out.contiguous()

    return attend


def heads_first(call: Usual, q: Tensor, k: Tensor, v: Tensor) -> Function | None:
    """Given `(q, k, v, mask)` in these layouts, what it returns makes a `_direct` function."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    spans = [size * step for x in (q, k, v) for size, step in zip(x.shape, x.stride(), strict=True)]
    is_small = 2 * max(batch * heads * queries * (keys + VECTOR), *spans) < pieces.OFFSETS
    if not (_SEES_RECOMPUTATIONS and is_small) or (call.causal and queries != keys):
        return None
    return functools.partial(_direct, call) if all(aligned(x) is x for x in (q, k, v)) else None


def _direct(call: Usual, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function | None:
    """For calls with this very mask, on tensors that are laid out as these are when transposed.

    It takes `(B, H, S, D)`, and gives the op's result, or None if it must not make the call.
    """
    reach, kernel, scale, dropout_p, causal, fits_cudnn = call
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    trains = kernels.needs_statistics(q, k, v)
    if dropout_p and not flash_drops():
        return None
    if mask is not None and (mask.dim() != 4 or queries * mask.stride(2) >= pieces.OFFSETS):
        return None
    if trains and cudnn_choice.seconds_saved(q, k, causal) < _LEAST_SAVED_IN_TRAINING:
        fits_cudnn = False
    if fits_cudnn and cudnn_choice.serves_eagerly(reach, q, k, v, mask, causal, False):
        kernel = "cudnn"
    if (kernel == "cudnn" and trains) or (kernel == "efficient" and heads != kv_heads):
        return None
    others: tuple[Any, ...] = (dropout_p, causal)
    if kernel != "flash":
        bias = None if mask is None else as_bias(mask, q.dtype, keys, kernel == "efficient")
        if bias is not None and kernel == "efficient":
            bias = bias.expand(batch, heads, queries, keys)
        others = (bias, trains, *others)
    run, is_on = getattr(torch, f"_scaled_dot_product_{kernel}_attention"), SWITCHES[kernel]

    def attend(q: Any, k: Any, v: Any) -> Any:
        offsets = q.storage_offset() | k.storage_offset() | v.storage_offset()
        # A recomputation must save what its forward pass did, and hooks may move what is saved.
        if offsets % VECTOR or not is_on() or may_be_recomputed():
            return None
        out = run(q, k, v, *others, scale=scale)[0].transpose(1, 2)
        if trains:
            out.register_hook(align_gradient)
        return out.contiguous()

    return attend
