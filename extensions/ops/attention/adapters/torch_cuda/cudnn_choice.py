"""Whether cuDNN serves a call: its shape repeats, torch would choose it, and it is right here."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from kernel_loader.extensions.core.isolation import isolated
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    cudnn_sdp_enabled,
    sdp_priority_order,
)
from kernel_loader.extensions.core.waiting import is_capturing
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn_trial
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.cudnn_plans import (
    Plans,
    may_train,
)
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.kernels import needs_statistics
from kernel_loader.extensions.ops.attention.options import attention_size

# Seconds that cuDNN saved over the flash kernel on an H200: in a prompt, for each score and element
# of a head; in decoding, for each element of K and V.
_SAVED_BY_PRODUCT, _SAVED_BY_READ = 5.2e-15, 2.7e-13
_LEAST_SAVED = 1e-5
_SAVED_IN_TRAINING = 1.75  # by each of its two plans, over the forward pass alone

_plans = Plans()


def serves(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, needs_lse: bool
) -> bool:
    if is_dynamo_compiling():
        exporting = torch.compiler.is_exporting()  # its program may run on another GPU
        return not exporting and _serves_graph(q, k, v, mask, causal, needs_lse)
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    if not can_read(q) or attention_size(queries, keys) == "tiny":  # the host's time is all of it
        return False
    trains = may_train()
    mask_form = None if mask is None else (mask.shape, mask.dtype)
    # A plan is for one set of strides, but offloading may change them before a recomputation.
    strides = None if trains else (q.stride(), k.stride(), v.stride())
    shape = (q.shape, v.shape, q.dtype, q.get_device(), mask_form, causal, needs_lse, strides)
    if order := _plans.granted.get(shape):
        is_same = order == sdp_priority_order()
        return _is_allowed() if is_same else _torch_prefers(q, k, v, mask, causal)
    products = batch * heads * queries * keys * dim / (2 if causal else 1)
    saving = max(products * _SAVED_BY_PRODUCT, 2 * k.numel() * _SAVED_BY_READ, _LEAST_SAVED)
    with_backward = needs_statistics(q, k, v)
    saving *= _SAVED_IN_TRAINING if with_backward else 1
    family = (heads, dim, q.dtype, queries == 1, mask is None, causal, needs_lse, with_backward)
    if not _plans.is_due(shape, family, queries, keys, saving) or is_capturing(q.device):
        return False
    if not _is_safe(q, k, v, mask, causal, needs_lse, trains):
        return False
    _plans.grant(shape, family, sdp_priority_order())
    return True


def _serves_graph(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, needs_lse: bool
) -> bool:
    """A graph of fixed shapes is there to be run again. One of changing shapes never plans."""
    from torch.fx.experimental import symbolic_shapes  # a slow import, which compiling has made

    sizes = (*q.shape, *v.shape, *(() if mask is None else mask.shape))
    if not all([symbolic_shapes.has_static_value(size) for size in sizes]):
        return False
    mask_dtype = None if mask is None else mask.dtype
    trains = needs_statistics(q, k, v)
    return _is_safe_for(q.device, q.dtype, mask_dtype, causal, needs_lse, trains, *sizes)


@constant_result
def _is_safe_for(
    device: torch.device,
    dtype: torch.dtype,
    mask_dtype: torch.dtype | None,
    causal: bool,
    needs_lse: bool,
    trains: bool,
    *sizes: int,
) -> bool:
    with isolated(device):
        shapes = sizes[:4], (*sizes[4:7], sizes[3]), sizes[4:8]
        q, k, v = (torch.empty(s, dtype=dtype, device=device, requires_grad=trains) for s in shapes)
        mask = torch.empty(sizes[8:], dtype=mask_dtype, device=device) if mask_dtype else None
        return _is_safe(q, k, v, mask, causal, needs_lse, trains)


def _is_safe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    needs_lse: bool,
    trains: bool,
) -> bool:
    if not _torch_prefers(q, k, v, mask, causal) or _meets_known_fault(q, k, v, mask, trains):
        return False
    kind = cudnn_trial.Kind(
        *(q.device, q.dtype, q.shape[3], v.shape[3], q.shape[2] != k.shape[2], q.shape[1] == 1),
        *(None if mask is None else mask.dtype == torch.bool, causal, needs_lse, trains),
    )
    return cudnn_trial.passes(kind, _torch_prefers)


def _meets_known_fault(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, trains: bool) -> bool:
    """Those that torch lets through, and that a small trial would not show."""
    if max(q.numel(), k.numel(), v.numel()) >= 2**31:
        return True
    if mask is None:
        return False
    if trains and k.shape[1] % 128 == 64:  # wrong gradients: pytorch/pytorch#196678
        return True
    is_grouped_decode = q.shape[1] == 1 and q.shape[2] != k.shape[2]
    return is_grouped_decode and _is_blackwell(q)  # wrong outputs: pytorch/pytorch#193893


def _is_blackwell(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.get_device_capability(q.device)[0] >= 10


def _is_allowed() -> bool:
    return cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()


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
