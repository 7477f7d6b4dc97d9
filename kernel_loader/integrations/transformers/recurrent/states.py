"""Our ops on the states in transformers' cache, which they leave as the stock code would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

Load = Callable[[str], Callable[..., Any]]  # gives an op by its name
# Given the tokens to take, the state to advance, and whether the stock code would take a step.
Run = Callable[[slice | None, Tensor | None, bool], Tensor]

_UPDATES = ("update_conv_state", "update_recurrent_state")
_STOCK = [getattr(kind, name) for kind in (Cache, LinearAttentionLayer) for name in _UPDATES]


def convolved(
    load: Load,
    conv: Any,
    x: Tensor,
    cache: Any,
    layer: int,
    activation: str | None,
    slot: int = 0,
    bounds: Tensor | None = None,
) -> Any:
    """x and the result are `(B, S, C)`. Packed sequences must have no state yet."""
    op, length = load("causal_conv1d"), x.shape[1]
    given = conv.weight.squeeze(1), conv.bias, activation and "silu"
    state = None if cache is None else cache.get_conv_state(layer, state_idx=slot)
    if state is not None and state.dtype is x.dtype and _may_write(cache, layer):
        out = op(x, *given, state)
        if slot == 0:
            cache.layers[layer].cumulative_length_linear.add_(length)
    elif cache is None:
        out = op(x, *given, None, bounds)
    else:
        width = conv.kernel_size[0]
        seen = cache.update_conv_state(x.mT, layer, state_idx=slot, conv_kernel_size=width)
        out = op(x, *given, None, bounds) if state is None else op(seen.mT, *given)[:, -length:]
    return out if out.dtype is x.dtype else out.to(x.dtype)


def advanced(
    run: Run, cache: Any, layer: int, x: Tensor, shape: tuple[int, ...], bounds: Tensor | None
) -> Tensor:
    """`shape` is that of one sequence's state. Of packed ones, the cache keeps the last."""
    if cache is None:
        return run(None, None, False)
    batch, length = x.shape[:2]
    state = cache.get_recurrent_state(layer, state_idx=0)
    is_step = state is not None and length == 1
    if state is not None and state.dtype is torch.float32 and _may_write(cache, layer):
        return run(None, state, is_step)
    if state is None:
        count = batch if bounds is None else len(bounds) - 1
        state = x.new_zeros((count, *shape), dtype=torch.float32)
    else:
        state = state.to(torch.float32, copy=True)
    # To crop a token later, the cache needs the state from before it.
    singly = min(cache.get_recurrent_states_to_keep(layer), length)
    if not singly:
        out = run(None, state, is_step)
        cache.update_recurrent_state(state[-batch:], layer)
        return out
    first = length - singly
    parts = [slice(0, first)] * bool(first) + [slice(t, t + 1) for t in range(first, length)]
    outputs, history = [], []
    for part in parts:
        outputs.append(run(part, state, part.start >= first))
        history.append(state.clone())
    cache.update_recurrent_state(history, layer)
    return torch.cat(outputs, 1)


def scanned(
    load: Load,
    mixer: Any,
    x: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Any,
    bounds: Tensor | None = None,
) -> Tensor:
    op, keys = load("selective_scan"), mixer.ssm_state_size
    x = x.unflatten(2, (mixer.num_heads, mixer.head_dim))
    B, C = B.unflatten(2, (-1, keys)), C.unflatten(2, (-1, keys))
    limits = [None if abs(each) > 1e38 else float(each) for each in mixer.time_step_limit]

    def run(tokens: slice | None, state: Tensor | None, is_step: bool) -> Any:
        x_part, dt_part, *keys_part = taken(tokens, x, dt, B, C)
        least, most = (None, None) if is_step else limits  # the stock step has none
        return op(
            x_part, dt_part, mixer.A_log, *keys_part, mixer.D, state, bounds, mixer.dt_bias,
            True, least, most, True,
        )  # fmt: skip

    return advanced(run, cache, mixer.layer_idx, x, (*x.shape[2:], keys), bounds).flatten(2)


def taken(tokens: slice | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors if tokens is None else tuple([each[:, tokens] for each in tensors])


def _may_write(cache: Any, layer: int) -> bool:
    """Whether its own update would do no more than copy the new state over the old."""
    if torch.is_grad_enabled() or cache.is_recording_past(layer):
        return False
    kinds = type(cache), type(cache.layers[layer])
    return [getattr(kind, name) for kind in kinds for name in _UPDATES] == _STOCK
