"""Keywords of a model's call that its layers drop on the way to the attention."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling

from kernel_loader._sdpa.recomputation import (
    Setting,
    enclosing_functions,
    repeat_in_checkpoints,
    repeat_in_functions,
)
from kernel_loader.extensions.core.torch_private import is_in_autograd_function

KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "output_attentions")
# With any of these, a call's tokens may not be those of whole rows.
OF_PACKED_CALLS = frozenset({"read_index", "cu_seq_lens_q", "cu_seq_lens_k", "block_indices"})

try:
    _collector = importlib.import_module("transformers.utils.output_capturing")._active_collector
except (AttributeError, ImportError):  # then the keyword alone tells
    _collector = None


class _Call(threading.local):
    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}
        self.outside: list[Any] = []


_call = _Call()


def hand_down_to_recomputations() -> None:
    repeat_in_checkpoints(_current_setting)


@contextlib.contextmanager
def handing_down(keywords: dict[str, Any]) -> Iterator[None]:
    before, outside = _call.keywords, _call.outside
    _call.keywords = {**before, **keywords}
    if not before and not is_compiling():
        _call.outside = enclosing_functions()
    try:
        yield
    finally:
        _call.keywords, _call.outside = before, outside


def with_dropped(keywords: dict[str, Any]) -> dict[str, Any]:
    """An attention call's keywords, and those that were meant to reach it."""
    if not (dropped := _dropped()):
        return keywords
    if not is_compiling() and is_in_autograd_function():
        repeat_in_functions(KEYWORDS, functools.partial(handing_down, dropped), _call.outside)
    return {**keywords, **{k: v for k, v in dropped.items() if _is_unset(keywords.get(k))}}


def is_collecting() -> bool:
    """Whether a call around this one has asked for something of its layers."""
    return bool(_call.keywords or (_collector is not None and _collector.get()))


def _is_unset(value: Any) -> bool:
    return value is None or value is False


def _dropped() -> dict[str, Any]:
    """Where hooks collect the weights, a layer need not hand `output_attentions` down."""
    collected = None if _collector is None or is_compiling() else _collector.get()
    if collected and any(name.endswith("attentions") for name in collected):
        return {**_call.keywords, "output_attentions": True}
    return _call.keywords


def _current_setting() -> Setting | None:
    dropped = _dropped()
    return functools.partial(handing_down, dropped) if dropped else None
