"""Which calls run on our ops. Any other runs the stock code, with the libraries that it finds."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.arguments import DTYPE_NAMES, INDEX_DTYPES
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.ops.recurrent import MOST_STEP_TOKENS
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside

SILU_NAMES = ("silu", "swish")


def fits(x: Any, *others: Any) -> bool:
    """Each of the others may be None."""
    if not (is_plain(x) and x.dtype in NARROW_DTYPES and x.numel()):
        return False
    return all(t is None or (is_plain_beside(t, x) and t.dtype in NARROW_DTYPES) for t in others)


def serves(op: str, x: Tensor, cache: Any, layer: int, packed: bool, has_library: bool) -> bool:
    """x is `(B, S, ...)`. `has_library` is whether the stock code has a kernel for a GPU."""
    is_training = torch.is_grad_enabled()
    if packed:
        has_past = cache is not None and _has_past(op, cache, layer)
        is_kept = cache is not None and cache.is_recording_past(layer)
        return len(x) == 1 and not (has_past or is_kept) and (x.is_cpu or not has_library)
    if x.is_cpu:  # under autocast, the stock code saves its products in half precision
        return not (is_training and torch.is_autocast_enabled("cpu"))
    is_step = x.shape[1] <= MOST_STEP_TOKENS and not is_training and cache is not None
    if is_step and _has_past(op, cache, layer) and not cache.is_recording_past(layer):
        return _has_kernel(kernel(op), x.device, x.dtype, ())
    features = ("prompt", "backward") if is_training else ("prompt",)
    return not has_library and _has_kernel(kernel(op), x.device, x.dtype, features)


def packed_bounds(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """None if they are not given in a form that we know."""
    bounds: Any = keywords.get("cu_seq_lens_q")
    numbers: Any = keywords.get("seq_idx")
    if is_plain_beside(bounds, x) and (numbers is None or not x.is_cpu):  # with no wait
        return bounds if bounds.dim() == 1 and bounds.dtype in INDEX_DTYPES else None
    if not (is_plain_beside(numbers, x) and numbers.shape == x.shape[:2]):
        return None
    edge = numbers.new_ones(1, dtype=torch.bool)
    return torch.cat([edge, numbers[0].diff() != 0, edge]).nonzero().flatten()


def _has_past(op: str, cache: Any, layer: int) -> bool:
    state = cache.get_recurrent_state if op != "causal_conv1d" else cache.get_conv_state
    return state(layer) is not None


@functools.lru_cache(maxsize=64)
def _has_kernel(
    loaded: Kernel, device: torch.device, dtype: torch.dtype, features: tuple[str, ...]
) -> bool:
    call = Call(device.type, device.index, DTYPE_NAMES[dtype], features)
    return not loaded._router.leaves_to_torch(call, False)
