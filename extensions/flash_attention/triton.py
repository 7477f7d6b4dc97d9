"""Attention through our Triton kernels: the operators, their launches and their gradients."""

from typing import Any

import torch
import triton
from torch import Tensor

from kernel_loader.extensions.flash_attention import triton_kernels
from kernel_loader.extensions.flash_attention.options import Window
from kernel_loader.extensions.flash_attention.triton_tiles import Problem, View
from kernel_loader.extensions.flash_attention.unpad import Packing, attend_dense_or_packed, band
from kernel_loader.extensions.torch_op import define_op

# (OWN, STEP) by the bytes in a padded row. Each fits the 64 KiB of shared memory of an AMD GPU.
_FORWARD_TILES = {128: (128, 64), 256: (64, 64), 512: (64, 32), 1024: (32, 16)}
_BACKWARD_TILES = {128: (64, 64), 256: (64, 32), 512: (32, 32), 1024: (16, 16)}

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? slopes, Tensor? seed, "
    "Tensor? starts_q, Tensor? starts_k, SymInt queries, SymInt keys, float scale, SymInt left, "
    "SymInt right, float softcap, float dropout_p"
)
_TENSOR_INPUTS = 9


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return attend_dense_or_packed(_attend, q, k, v, **options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    attn_mask: Tensor | None = None,
    softcap: float = 0.0,
    scale: float | None = None,
    window: Window | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    extent: tuple[Any, ...] = (None, None, q.shape[1], k.shape[1])
    if packing is not None:
        extent = (packing[0].starts, packing[1].starts, packing[0].longest, packing[1].longest)
    # A tensor, so that a captured CUDA graph draws a new pattern on each replay.
    seed = torch.randint(1 << 62, (1,), device=q.device) if dropout_p else None
    sinks, slopes = (None if x is None else x.float() for x in (sinks, alibi_slopes))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    numbers = (scale, *band(causal, window), softcap, dropout_p)
    out, lse, _, _ = _forward_op(q, k, v, sinks, attn_mask, slopes, seed, *extent, *numbers)
    return out, lse


def _tokens(x: Tensor) -> View:
    """Of `(B, S, H, D)` or `(tokens, H, D)`."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return View(x, x.stride(0) if x.dim() == 4 else 0, x.stride(-3), x.stride(-2))


def _rows(x: Tensor) -> View:
    """Of `(B, H, S)` or `(H, tokens)`."""
    return View(x, x.stride(0) if x.dim() == 3 else 0, x.stride(-1), x.stride(-2))


def _problem(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Problem:
    _, mask, slopes, seed, starts_q, starts_k, queries, keys, *numbers = others
    scale, left, right, softcap, dropout_p = numbers
    heads, mask_key_stride = q.shape[-2], None
    if mask is not None:
        mask = mask.expand(len(q), heads, queries, keys)
        mask_key_stride = mask.stride(3)
        mask = _rows((mask.view(torch.uint8) if mask.dtype == torch.bool else mask)[..., 0])
    if slopes is not None:
        slopes = View(slopes, slopes.stride(0) if slopes.dim() == 2 else 0, 0, slopes.stride(-1))
    return Problem(
        *(_tokens(q), _tokens(k), _tokens(v), heads, heads // k.shape[-2], queries, keys),
        starts_q=starts_q,
        starts_k=starts_k,
        scale=scale,
        left=left if left >= 0 else None,
        right=right if right >= 0 else None,
        softcap=softcap or None,
        slopes=slopes,
        mask=mask,
        mask_key_stride=mask_key_stride,
        seed=seed,
        dropout_p=dropout_p,
        kept_scale=1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
    )


def _launch(kernel: Any, problem: Problem, *arguments: Any) -> None:
    q, v = problem.q.data, problem.v.data
    # A matrix product needs each side to be at least 16.
    pad_d, pad_dv = (max(16, triton.next_power_of_2(x.shape[-1])) for x in (q, v))
    row_bytes = max(128, max(pad_d, pad_dv) * q.element_size())
    tiles = _FORWARD_TILES if kernel is triton_kernels.forward else _BACKWARD_TILES
    own, step = tiles[row_bytes]
    length, heads = problem.queries, problem.heads
    if kernel is triton_kernels.backward_keys:
        length, heads = problem.keys, problem.heads // problem.group
    sequences = len(q) if problem.starts_q is None else len(problem.starts_q) - 1
    blocks = triton.cdiv(length, own)
    sizes = dict(D=q.shape[-1], PAD_D=pad_d, DV=v.shape[-1], PAD_DV=pad_dv, OWN=own, STEP=step)
    with torch.cuda.device_of(q):  # Triton launches on the current device
        kernel[(blocks * heads * sequences,)](
            problem, blocks, *arguments, **sizes, num_warps=4, num_stages=2
        )


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    statistics = [q.new_empty(rows, dtype=torch.float32) for _ in ("lse", "peaks", "norms")]
    return q.new_empty(*q.shape[:-1], v.shape[-1]), *statistics


def _forward(*inputs: Any) -> tuple[Tensor, ...]:
    out, *statistics = _forward_outputs(*inputs)
    sinks = None if inputs[3] is None else inputs[3].contiguous()
    _launch(triton_kernels.forward, _problem(*inputs), sinks, _tokens(out), *map(_rows, statistics))
    return out, *statistics


def _backward_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and each row's delta."""
    return tuple(x.new_empty(x.shape) for x in (*arguments[5:8], arguments[3]))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad_out, grad_lse, out, peaks, norms, *inputs = arguments
    grad_q, grad_k, grad_v, deltas = _backward_outputs(*arguments)
    shared = (_problem(*inputs), _tokens(grad_out), _rows(peaks), _rows(norms), _rows(deltas))
    _launch(
        triton_kernels.backward_queries, *shared, _tokens(out), _rows(grad_lse), _tokens(grad_q)
    )
    _launch(triton_kernels.backward_keys, *shared, _tokens(grad_k), _tokens(grad_v))
    return grad_q, grad_k, grad_v, deltas


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, peaks, norms = output
    ctx.mark_non_differentiable(peaks, norms)
    ctx.save_for_backward(out, peaks, norms, *inputs[:_TENSOR_INPUTS])
    ctx.numbers = inputs[_TENSOR_INPUTS:]


def _gradients(ctx: Any, grad_out: Tensor, grad_lse: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    out, peaks, norms, *tensors = ctx.saved_tensors
    *grads, deltas = _backward_op(grad_out, grad_lse, out, peaks, norms, *tensors, *ctx.numbers)
    if ctx.needs_input_grad[3]:
        shares = (tensors[3][:, None] - peaks).exp() * norms
        grads.append(-(shares * deltas).transpose(0, -2).flatten(1).sum(1))
    return *grads, *[None] * (_TENSOR_INPUTS + len(ctx.numbers) - len(grads))


_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"
_forward_op = define_op(
    f"flash_attention_triton({_INPUTS}) -> {_RESULTS}",
    _forward,
    _forward_outputs,
    save=_save,
    backward=_gradients,
)
_backward_op = define_op(
    "flash_attention_triton_backward(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor peaks, "
    f"Tensor norms, {_INPUTS}) -> {_RESULTS}",
    _backward,
    _backward_outputs,
    no_gradient="load flash_attention_reference, which has a second derivative",
)
torch.library.impl("kernel_loader::flash_attention_triton", "CUDA", _forward)
torch.library.impl("kernel_loader::flash_attention_triton_backward", "CUDA", _backward)
