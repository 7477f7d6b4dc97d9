"""Whether cuDNN serves a call: its shape repeats, torch would choose it, and it is right here."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from kernel_loader.extensions.core.isolation import isolated
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    may_be_recomputed,
    sdp_priority_order,
)
from kernel_loader.extensions.core.waiting import is_capturing
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn_trial
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.cudnn_plans import Plans
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.kernels import needs_statistics
from kernel_loader.extensions.ops.attention.adapters.torch_kernels import cudnn_is_wrong, is_enabled
from kernel_loader.extensions.ops.attention.adapters.torch_limits import Reach
from kernel_loader.extensions.ops.attention.options import attention_size

# Seconds that cuDNN saved over the flash kernel on an H200: in a prompt, for each score and element
# of a head; in decoding, for each element of K and V.
_SAVED_BY_PRODUCT, _SAVED_BY_READ = 5.2e-15, 2.7e-13
_LEAST_SAVED = 1e-5

_plans = Plans()


def serves(
    reach: Reach, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, with_lse: bool
) -> bool:
    if is_dynamo_compiling():
        exporting = torch.compiler.is_exporting()  # its program may run on another GPU
        return not exporting and _serves_graph(reach, q, k, v, mask, causal, with_lse)
    if not can_read(q) or attention_size(q.shape[1], k.shape[1]) == "tiny":  # all host's time
        return False
    return serves_eagerly(reach, q, k, v, mask, causal, with_lse)


def serves_eagerly(
    reach: Reach, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, with_lse: bool
) -> bool:
    """For a call that is not traced, nor tiny."""
    (_, queries, heads, dim), keys = q.shape, k.shape[1]
    recomputed = may_be_recomputed()
    trains = recomputed or needs_statistics(q, k, v)  # checkpointing may hide the gradient at first
    family = (heads, dim, q.dtype, queries == 1, mask is None, causal, with_lse, trains, recomputed)
    mask_form = None if mask is None else (mask.shape, mask.dtype)
    # A plan is for one set of strides, but offloading may change them before a recomputation.
    strides = None if recomputed else (q.stride(), k.stride(), v.stride())
    shape = (family, q.shape, v.shape, q.get_device(), mask_form, strides)
    if order := _plans.granted(recomputed).get(shape):
        is_same = order == sdp_priority_order()
        return _is_allowed() if is_same else _torch_prefers(q, k, v, mask, causal)
    saving = seconds_saved(q, k, causal)
    if _plans.grows(queries, keys) or not _plans.is_due(shape, family, saving, recomputed):
        return False
    if is_capturing(q.device) or cudnn_is_wrong(reach, q, k, v, mask, causal, trains):
        return False
    if not _passes_trial(q, k, v, mask, causal, with_lse, trains):
        return False
    _plans.grant(shape, family, sdp_priority_order(), recomputed)
    return True


def seconds_saved(q: Tensor, k: Tensor, causal: bool) -> float:
    products = q.numel() * k.shape[1] / (2 if causal else 1)
    return max(products * _SAVED_BY_PRODUCT, 2 * k.numel() * _SAVED_BY_READ, _LEAST_SAVED)


def _serves_graph(
    reach: Reach, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, with_lse: bool
) -> bool:
    """A graph of fixed shapes is there to be run again. One of changing shapes never plans."""
    from torch.fx.experimental import symbolic_shapes  # a slow import, which compiling has made

    sizes = (*q.shape, *v.shape, *(() if mask is None else mask.shape))
    if not all([symbolic_shapes.has_static_value(size) for size in sizes]):
        return False
    mask_dtype = None if mask is None else mask.dtype
    trains = needs_statistics(q, k, v)
    if cudnn_is_wrong(reach, q, k, v, mask, causal, trains):
        return False
    return _passes_trial_for(q.device, q.dtype, mask_dtype, causal, with_lse, trains, *sizes)


@constant_result
def _passes_trial_for(
    device: torch.device,
    dtype: torch.dtype,
    mask_dtype: torch.dtype | None,
    causal: bool,
    with_lse: bool,
    trains: bool,
    *sizes: int,
) -> bool:
    with isolated(device):
        shapes = sizes[:4], (*sizes[4:7], sizes[3]), sizes[4:8]
        q, k, v = (torch.empty(s, dtype=dtype, device=device, requires_grad=trains) for s in shapes)
        mask = torch.empty(sizes[8:], dtype=mask_dtype, device=device) if mask_dtype else None
        return _passes_trial(q, k, v, mask, causal, with_lse, trains)


def _passes_trial(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    with_lse: bool,
    trains: bool,
) -> bool:
    if not _torch_prefers(q, k, v, mask, causal):
        return False
    kind = cudnn_trial.Kind(
        *(q.device, q.dtype, q.shape[3], v.shape[3], q.shape[2] != k.shape[2], q.shape[1] == 1),
        *(None if mask is None else mask.dtype == torch.bool, causal, with_lse, trains),
    )
    return cudnn_trial.passes(kind, _torch_prefers)


def _is_allowed() -> bool:
    return is_enabled("cudnn") and not torch.are_deterministic_algorithms_enabled()


def _torch_prefers(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """This follows cuDNN's limits and version, `sdpa_kernel` and the deterministic mode."""
    if not _is_allowed():
        return False
    try:
        chosen = torch._fused_sdp_choice(
            *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, 0.0, causal),
            enable_gqa=q.shape[2] != k.shape[2],
        )
    except RuntimeError:  # every kernel that is turned on refuses it
        return False
    return chosen == SDPBackend.CUDNN_ATTENTION.value
