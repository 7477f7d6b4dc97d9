"""One call of torch's attention, with its inputs in the form that a fused kernel takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend

from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.requirements import release
from kernel_loader.extensions.ops.attention.adapters import sdpa_cuda
from kernel_loader.extensions.ops.attention.adapters.adapting import (
    fold_groups,
    has_few_queries,
    repeat_heads,
    round_up,
    widen,
)
from kernel_loader.extensions.ops.attention.adapters.bias import is_loadable
from kernel_loader.extensions.ops.attention.adapters.pieces import attend_in_pieces
from kernel_loader.extensions.ops.attention.dense import Geometry

QUADRATIC = "only torch's math kernel applies, whose memory grows with the square of the length"
_TORCH = release(torch.__version__)
_CPU_LANES = 16
_MPS_DECODE_QUERIES, _MPS_DECODE_KEYS = 8, 1024  # the most and the fewest, for its two-pass kernel
_GPU_ALIGNMENT = 8  # elements; 16 bytes in half precision


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    kernel: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Takes and returns `(B, S, H, D)`. `kernel` stands in for torch's, for `explain`."""
    if not q.is_cuda:
        return _attend(scale, is_causal, dropout_p, kernel, q, k, v, mask)
    drops = dropout_p > 0 and not sdpa_cuda.flash_serves(q, mask, dropout_p)
    piece = functools.partial(_attend_piece, scale, is_causal, dropout_p, kernel)
    return attend_in_pieces(piece, q, k, v, mask, is_causal, drops)


def _attend_piece(
    scale: float,
    causal: bool,
    dropout_p: float,
    kernel: Callable[..., Tensor] | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if causal and q.shape[1] != k.shape[1]:  # torch aligns to the top left
        mask, causal = Geometry(q.shape[1], k.shape[1], q.device).visible(True, None), False
    return _attend(scale, causal, dropout_p, kernel, q, k, v, mask)


def _attend(
    scale: float,
    is_causal: bool,
    dropout_p: float,
    kernel: Callable[..., Tensor] | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> Tensor:
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, value_dim = v.shape
    device, eager = q.device.type, not is_compiling()
    if mask is not None:
        mask = _fitted_mask(mask, q, keys)
    elif device == "cpu" and eager and keys < _CPU_LANES:
        # With no mask and less than a vector of keys, torch turns a row of NaN into zeros.
        mask, is_causal = _float_mask(None, is_causal, q, keys), False
    if device == "mps" and _mps_needs_float_mask(q, keys, is_causal):
        mask, is_causal = _float_mask(mask, is_causal, q, keys), False
    if device in ("cpu", "cuda", "xpu") or (device == "mps" and _TORCH < (2, 12)):
        size = round_up(max(dim, value_dim), _GPU_ALIGNMENT if device == "cuda" else 1)
        if size != dim or size != value_dim:
            q, k, v = widen(q, size), widen(k, size), widen(v, size)
    if device in ("cpu", "cuda", "xpu"):
        q, k, v = _in_rows(q), _in_rows(k), _in_rows(v)

    fold = heads != kv_heads and not is_causal and has_few_queries(q)
    if heads != kv_heads and not fold and not _fuses_groups(q, mask, dropout_p):
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if fold:
        q, mask = fold_groups(q, mask, kv_heads)
    if device == "cuda" and mask is not None and q.shape[2] > 1 and k.stride(1) == v.stride(1) == 0:
        # With these strides, the efficient kernel gives a query that is alone in its block the
        # wrong row of the mask.
        k, v = (x.clone(memory_format=torch.contiguous_format) for x in (k, v))

    # The operator itself: `override_sdpa` replaces the function in torch.nn.functional.
    run = kernel or torch.ops.aten.scaled_dot_product_attention.default
    if device == "cuda" and kernel is None:
        chooses = sdpa_cuda.must_choose(q, k, v, mask, is_causal, dropout_p)
        run = functools.partial(sdpa_cuda.attend, sdpa_cuda.chosen_kernel if chooses else run)
    out: Tensor = run(
        q,
        k,
        v,
        mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    if fold:
        out = out.reshape(batch, heads, queries, out.shape[3])
    out = out.transpose(1, 2)
    return out if out.shape[3] == value_dim else out[..., :value_dim]


def choice(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **arguments: Any) -> str:
    """Which kernel torch would run, in words."""
    device = q.device.type
    if device == "xla" or (device == "npu" and mask is not None and mask.is_floating_point()):
        return QUADRATIC
    if device == "mps":
        return "on MPS, torch's memory may grow with the square of the length"
    if device not in ("cpu", "cuda", "xpu"):
        return f"torch does not say which kernel it runs on {device}"
    if device != "cpu" and not this_machine().device_count(device):
        return f"torch cannot say which kernel it would run: this machine has no {device} device"
    causal, dropout_p = arguments["is_causal"], arguments["dropout_p"]
    if device == "cuda" and sdpa_cuda.must_choose(q, k, v, mask, causal, dropout_p):
        name = "flash" if sdpa_cuda.flash_serves(q, mask, dropout_p) else "efficient"
        return f"calls torch's {name} kernel, as the one that torch may choose has a fault here"
    try:
        chosen = SDPBackend(torch._fused_sdp_choice(q, k, v, mask, **arguments))
    except RuntimeError as error:
        return f"torch finds no kernel: {str(error).splitlines()[0]}"
    return (
        QUADRATIC if chosen == SDPBackend.MATH else f"torch runs its {chosen.name.lower()} kernel"
    )


def _fitted_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    # Only the CPU kernel takes a float32 mask beside another dtype, and it misreads one in float64.
    if mask.is_floating_point() and (not q.is_cpu or q.dtype == torch.float64):
        mask = mask.to(q.dtype)
    is_ready = q.is_cuda and mask.shape[3] == keys and is_loadable(mask, pad_rows=True)
    fits = is_ready or (q.is_cpu and mask.stride(3) == 1)
    return mask if fits else mask.expand(-1, -1, -1, keys).contiguous()


def _float_mask(mask: Tensor | None, is_causal: bool, q: Tensor, keys: int) -> Tensor:
    if mask is not None:
        return mask if mask.is_floating_point() else torch.where(mask, q.new_zeros(()), -torch.inf)
    if is_causal:
        return q.new_full((1, 1, q.shape[1], keys), -torch.inf).triu_(1)
    return q.new_zeros(1, 1, 1, keys)


def _mps_needs_float_mask(q: Tensor, keys: int, is_causal: bool) -> bool:
    """Whether torch has a fault in half precision here, which such a mask steers round."""
    if q.dtype.itemsize != 2:
        return False
    if is_causal:  # a query sees up to three later keys
        return _TORCH < (2, 13)
    return (2, 8) <= _TORCH < (2, 11) and (  # the two-pass kernel overruns its buffers
        is_compiling() or (q.shape[1] <= _MPS_DECODE_QUERIES and keys >= _MPS_DECODE_KEYS)
    )


def _in_rows(x: Tensor) -> Tensor:
    """Fused kernels need each head to be dense, and on GPUs to start at an aligned address."""
    fits = x.stride(3) == 1
    if fits and x.is_cuda and not is_compiling():
        fits = not any(step % _GPU_ALIGNMENT for step in (x.storage_offset(), *x.stride()[:3]))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _fuses_groups(q: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """Elsewhere, `enable_gqa` may send the call to the quadratic kernel."""
    if q.is_cuda:
        return sdpa_cuda.flash_serves(q, mask, dropout_p)
    return q.device.type in ("cpu", "xpu") and _TORCH >= (2, 9)
