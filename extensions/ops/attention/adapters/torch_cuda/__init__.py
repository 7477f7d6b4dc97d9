"""Attention on the three fused kernels inside torch's CUDA build, each called directly.

cuDNN is the fastest, but plans anew for each shape, so it serves those that repeat. The flash
kernel serves the rest, and the efficient one takes masks, float32 and older GPUs.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    functorch_active,
)
from kernel_loader.extensions.ops.attention import reference
from kernel_loader.extensions.ops.attention.adapters import flash2_quirks, sdpa
from kernel_loader.extensions.ops.attention.adapters.adapting import CAUSAL, UNBOUNDED
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import (
    cudnn_choice,
    efficient,
    kernels,
    normalizer,
    planned,
)
from kernel_loader.extensions.ops.attention.adapters.torch_kernels import flash_drops, is_enabled
from kernel_loader.extensions.ops.attention.adapters.torch_limits import Reach, reach_of
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import vendor_inputs
from kernel_loader.extensions.ops.attention.options import MOST_SEQUENCES, Window
from kernel_loader.extensions.ops.attention.unpad import Packing, attend_dense_or_packed, band

_reaches: dict[int, Reach] = {}  # by the GPU's index


def attention_for(machine: Machine) -> Callable[..., Any]:
    kernels.check_signatures()
    _reaches.update({gpu.index: reach_of(gpu, machine) for gpu in machine.devices("cuda")})
    return flash_attention


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    index = max(q.get_device(), 0)
    reach = Reach(*_traced_reach(index)) if is_dynamo_compiling() else _reaches[index]
    kernel = _kernel_for_any_shape(reach, q, k, v, options)
    if kernel is None:
        needs_lse = "sinks" in options or "return_lse" in options
        return (reference if needs_lse else sdpa).flash_attention(q, k, v, **options)
    if "seq_len_info_q" in options:
        return attend_dense_or_packed(functools.partial(_attend, kernel, None), q, k, v, **options)
    out, lse = _attend(kernel, reach if reach.cudnn else None, q, k, v, None, **options)
    return out if lse is None else (out, lse)


def _usual(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> planned.Usual | None:
    reach = _reaches[max(q.get_device(), 0)]
    return planned.usual(reach, _kernel_for_any_shape(reach, q, k, v, options), q, k, v, options)


def _for_plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    call = _usual(q, k, v, options)
    return call and planned.for_plan(call, flash_attention)


def _heads_first(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    call = _usual(q, k, v, options)
    return call and planned.heads_first(call, q, k, v)


vars(flash_attention).update(_for_plan=_for_plan, _heads_first=_heads_first)


def notes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Iterator[str]:
    reach = _reaches[max(q.get_device(), 0)]
    kernel = _kernel_for_any_shape(reach, q, k, v, options)
    if kernel is None:
        yield "hands this call on, as the kernel that it needs is turned off or cannot take it"
        return
    yield f"through torch's {kernel} kernel"
    beyond_cudnn = options.keys() & {"seq_len_info_q", "window", "dropout_p"}
    if reach.cudnn and q.dtype.itemsize == 2 and not beyond_cudnn:
        yield "a shape that repeats may move to cuDNN"
    if kernel == "efficient" and efficient.repeats_heads(q, k):
        yield "copies k and v for each query head"


@constant_result
def _traced_reach(index: int) -> tuple[bool, ...]:
    return tuple(_reaches[index])


def _kernel_for_any_shape(
    reach: Reach, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> str | None:
    """None if torch's SDPA must decide, or for the lse, the reference."""
    info = options.get("seq_len_info_q")
    shape = q.shape
    sequences = shape[0] if info is None else info.cu_seqlens.shape[0] - 1
    dropout_p = options.get("dropout_p", 0.0)
    if sequences > MOST_SEQUENCES or dropout_p == 1 or functorch_active():
        return None
    if "attn_mask" not in options and q.dtype.itemsize == 2 and is_enabled("flash"):
        widest = max(shape[-1], v.shape[-1])
        trains = kernels.needs_statistics(q, k, v) or wants_grad(options.get("sinks"))
        if reach.flash_takes(widest, trains, dropout_p > 0) and (not dropout_p or flash_drops()):
            return "flash"
    if info is not None or "window" in options or "sinks" in options or "return_lse" in options:
        return None
    return "efficient" if is_enabled("efficient") else None


def _attend(
    kernel: str,
    cudnn: Reach | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    window: Window | None = None,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    window = band(causal, window)
    if packing is None and q.shape[1] == 1:
        # Only with no window does the flash kernel read K and V once for a group of heads.
        if window[0] >= 0 and not is_compiling():
            k, v, window = k[:, -window[0] - 1 :], v[:, -window[0] - 1 :], UNBOUNDED
        window = (window[0], 0) if window[0] >= 0 else UNBOUNDED
    inputs = vendor_inputs(q, k, v, scale, dropout_p, one_size=kernel == "flash", expanded=True)
    q, k, v = inputs.q, inputs.k, inputs.v
    # cuDNN aligns to the top left. Its dropout has another pattern, which a seed must not see.
    fits_cudnn = window == UNBOUNDED or (window == CAUSAL and q.shape[1] == k.shape[1])
    needs_lse = return_lse or sinks is not None
    fits_cudnn = fits_cudnn and not dropout_p and q.dtype.itemsize == 2
    if fits_cudnn and cudnn is not None:
        serves = cudnn_choice.serves(cudnn, q, k, v, attn_mask, window == CAUSAL, needs_lse)
        kernel = "cudnn" if serves else kernel
    if kernel == "efficient":
        out = efficient.attend(q, k, v, attn_mask, window, inputs.scale, dropout_p)
        return inputs.finish(out), None
    run = functools.partial(
        _run, (kernel, inputs.scale, dropout_p, window), attn_mask, sinks, return_lse
    )
    if window[1] == 0 or window == UNBOUNDED:
        out, lse = run(q, k, v, packing)
    else:
        out, lse = flash2_quirks.attend_looking_ahead(run, q, k, v, packing)
    return inputs.finish(out, aligns_gradient=kernel != "cudnn"), lse


def _run(
    choices: tuple[str, float, float, Window],
    mask: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
) -> tuple[Tensor, Tensor | None]:
    if packing is None:
        starts_q, starts_k, settings = None, None, (*choices, q.shape[1], k.shape[1])
    else:
        queries, keys = packing
        starts_q, starts_k = queries.starts, keys.starts
        settings = (*choices, flash2_quirks.longest_query(queries), keys.longest)
    if return_lse or sinks is not None:
        return normalizer.attend(q, k, v, sinks, starts_q, starts_k, settings, return_lse)
    return kernels.forward(q, k, v, mask, starts_q, starts_k, settings)[0], None
