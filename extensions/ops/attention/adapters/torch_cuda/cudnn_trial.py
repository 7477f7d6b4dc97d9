"""One small call of cuDNN against float64, before it first serves a kind of call.

The extension's first-use check never reaches cuDNN, since its shape does not repeat. What cuDNN
makes of a row with no keys also differs between its releases, and only a trial can tell.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.isolation import isolated
from kernel_loader.extensions.ops.attention.adapters.adapting import CAUSAL, UNBOUNDED
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import kernels, normalizer

_KEYS, _PADDING = 203, 140  # the padding hides a whole tile, and the keys fill none
_SCALE = 0.05
_SLACK = 4.0  # it looks for a wrong meaning, not for rounding


class Kind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    dim: int
    value_dim: int
    grouped: bool
    one_query: bool
    mask_is_bool: bool | None
    causal: bool
    needs_lse: bool
    trains: bool


@functools.cache
def passes(kind: Kind, torch_prefers: Callable[..., bool]) -> bool:
    try:
        with isolated(kind.device):
            faults = _faults(kind, torch_prefers)
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about cuDNN, so it must not be remembered
    except Exception as error:
        faults = [f"{type(error).__name__}: {error}"]
    if faults:
        logging.getLogger("kernel_loader").info("not cuDNN for %s: %s", kind, "; ".join(faults))
    return not faults


def _faults(kind: Kind, torch_prefers: Callable[..., bool]) -> list[str]:
    from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
    from kernel_loader.extensions.core.checking.case import Draw
    from kernel_loader.extensions.ops.attention.samples.textbook import textbook

    draw, queries = Draw(0, kind.dtype, kind.device), 1 if kind.one_query else _KEYS
    kv_heads = 2 if kind.grouped else 4
    arguments: dict[str, Any] = {
        "q": draw(3, queries, 4, kind.dim),
        "k": draw(3, _KEYS, kv_heads, kind.dim),
        "v": draw(3, _KEYS, kv_heads, kind.value_dim),
        "attn_mask": None,
        "sinks": draw(4) + 4 if kind.needs_lse else None,
    }
    if kind.mask_is_bool is not None:
        shown = draw.bools(3, 1, queries, _KEYS)
        shown[0, ..., :_PADDING], shown[1] = False, False
        biased = draw(*shown.shape).masked_fill(~shown, -torch.inf)
        arguments["attn_mask"] = shown if kind.mask_is_bool else biased
    leaves = ("q", "k", "v") if kind.trains else ()
    arguments = with_grad(arguments, leaves) | {"causal": kind.causal, "scale": _SCALE}
    if not torch_prefers(*(arguments[name] for name in ("q", "k", "v", "attn_mask", "causal"))):
        return ["torch would not choose it"]
    faults = mismatches(_attend, textbook, arguments, str(kind.dtype).split(".")[1], _SLACK)
    if kind.mask_is_bool is False:  # transformers hides whole rows so
        arguments["attn_mask"] = biased.clamp(min=torch.finfo(kind.dtype).min)
        out = _attend(**arguments)
        grads = torch.autograd.grad(out.sum(), [arguments[x] for x in leaves]) if leaves else ()
        if not all(x.isfinite().all() for x in (out, *grads)):
            faults.append("a row of the lowest number is not finite")
    return faults


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
) -> Tensor:
    settings = ("cudnn", scale, 0.0, CAUSAL if causal else UNBOUNDED, q.shape[1], k.shape[1])
    if sinks is not None:
        return normalizer.attend(q, k, v, sinks, None, None, settings, False)[0]
    return kernels.forward(q, k, v, attn_mask, None, None, settings)[0]
