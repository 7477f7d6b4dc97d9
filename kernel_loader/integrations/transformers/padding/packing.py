"""One call of an encoder, with the real tokens of all its rows packed into one row.

The call runs on shallow copies of the model and its encoder, so no module changes, and no
recording of the model's ordinary pass can stand for it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from kernel_loader.extensions.core.modes import can_read, watcher
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.integrations.transformers.attention.keywords import handing_down, with_dropped
from kernel_loader.integrations.transformers.model_class import stock_class
from kernel_loader.integrations.transformers.padding.encoders import (
    is_classifier,
    obstacle,
    stack_name,
)

# With less padding than either, an ordinary pass is as quick, and can be replayed.
LEAST_TOKENS, LEAST_SHARE = 32, 0.1
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "task_type_ids"),
    *("position_ids", "labels", "num_items_in_batch", "return_dict"),
}


class _Thread(threading.local):
    pooled: Module | None = None


_thread = _Thread()


@contextlib.contextmanager
def padding_unread(encoder: Module) -> Iterator[None]:
    """In the block, nothing on this thread reads the bare encoder's output where it is masked."""
    before, _thread.pooled = _thread.pooled, encoder
    try:
        yield
    finally:
        _thread.pooled = before


def without_padding(model: Any, given: dict[str, Any]) -> Module | None:
    """What to make this call on, or None if that is the model itself."""
    if torch.is_grad_enabled() or (real := _real_tokens(given)) is None:
        return None
    if not (model is _thread.pooled or is_classifier(model)) or not _is_plain_call(given):
        return None
    # A recording of an outer model keeps these two answers as checks, but could keep no count.
    spared = max(LEAST_TOKENS, int(LEAST_SHARE * real.numel()))
    if not (real.count_nonzero() <= real.numel() - spared and real[:, 0].all()):
        return None
    if obstacle(model) or any(layer.training for layer in model.modules()):
        return None
    encoder, name = model.base_model, stack_name(model.base_model)
    packed = _copy_with(encoder, name, functools.partial(_run, getattr(encoder, name), real))
    return packed if encoder is model else _copy_with(model, model.base_model_prefix, packed)


def _real_tokens(given: dict[str, Any]) -> Tensor | None:
    """The mask, with a row for each sequence, if it is one for a batch of tokens on the CPU."""
    mask, ids, vectors = map(given.get, ("attention_mask", "input_ids", "inputs_embeds"))
    if type(mask) is not Tensor or not (mask.is_cpu and can_read(mask)) or mask.is_nested:
        return None
    if mask.numel() <= LEAST_TOKENS or mask.dim() < 2 or functorch_active() or watcher():
        return None
    tokens = vectors if ids is None else ids
    if not isinstance(tokens, Tensor) or not tokens.is_cpu or tokens.is_nested:
        return None
    shape = tokens.shape[:-1] if ids is None else tokens.shape
    return mask.flatten(0, -2) if mask.shape == shape else None


def _is_plain_call(given: dict[str, Any]) -> bool:
    others = (value for name, value in given.items() if name not in _UNDERSTOOD)
    return all(value is None or value is False for value in others) and not with_dropped({})


def _copy_with(model: Module, name: str, part: Any) -> Module:
    copy: Module = object.__new__(stock_class(model))
    vars(copy).update(vars(model), **{name: part})
    return copy


def _run(
    stack: Module, real: Tensor, hidden_states: Tensor, attention_mask: Any = None, **keywords: Any
) -> Any:
    """As the stack of layers, but that its output is zero where the mask is."""
    places = real.flatten().nonzero()[:, 0]
    lengths = real.count_nonzero(1)
    # Reading a list also keeps any recording of an outer model from holding this pass.
    longest, ends = max(lengths.tolist()), pad(lengths.cumsum(0), (1, 0))
    bounds = dict(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=longest)
    keywords.pop("position_ids", None)
    with handing_down({**bounds, "max_length_k": longest}):
        out = stack(hidden_states.flatten(0, 1).index_select(0, places)[None], None, **keywords)
    tokens = out.last_hidden_state[0]
    padded = tokens.new_zeros(real.numel(), tokens.shape[1]).index_copy_(0, places, tokens)
    return type(out)(last_hidden_state=padded.unflatten(0, real.shape))
