"""Finding out what a model does between its cache and its attention. None declares it."""

import enum
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import HookedDummyCache

from kernel_loader._dispatch.paged import has_paged_kernel
from kernel_loader.integrations.transformers.attention.masks import pattern_of

_TOKENS = 2


class Reads(enum.Enum):
    """How a continuous batch's attention gets at the cache."""

    BY_STOCK = enum.auto()  # ours cannot serve: the model needs a mask
    NOT_IN_GRAPHS = enum.auto()  # ours cannot be captured on this device
    GATHERED = enum.auto()  # the cache copies out each request's keys
    IN_PLACE = enum.auto()  # decoding steps may also go through block tables


class Trial(HookedDummyCache):  # type: ignore[misc]
    """Stands in for the cache, and for a keyword of continuous batching that reaches attention."""

    def __init__(self) -> None:
        super().__init__()
        self.needs_mask = self.changes_keys = self.lacks_kernel = False
        self.calls: dict[int, int] = {}  # of the attention, by layer
        self._last: tuple[Any, Any, Any] = (None, None, None)

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.calls[layer_idx] = 0
        self._last = (layer_idx, key, value)
        return key, value

    def see(self, module: Any, key: Tensor, value: Tensor, mask: Any, is_plain: bool) -> None:
        layer, cached_key, cached_value = self._last
        is_known = layer is not None and layer == getattr(module, "layer_idx", None)
        pattern = None if mask is None else pattern_of(mask, _TOKENS, _TOKENS)
        is_causal = mask is None or (pattern is not None and pattern.causal)
        if not (is_known and is_plain and is_causal and hasattr(module, "config")):
            self.needs_mask = True
            return
        self.calls[layer] += 1
        is_as_cached = key is cached_key and value is cached_value
        self.changes_keys |= not is_as_cached or self.calls[layer] > 1
        self.lacks_kernel |= not has_paged_kernel(key, value)


def how_cache_is_read(model: Any, in_graphs: bool) -> Reads:
    """By one short forward pass, like that with which transformers sizes the cache."""
    trial = Trial()
    positions = torch.arange(_TOKENS, device=model.device)[None]
    inputs = {"input_ids": torch.zeros_like(positions), "position_ids": positions}
    try:
        with torch.no_grad():
            model(**inputs, cache=trial, use_cache=False, read_index=trial)
    except (AttributeError, TypeError, ValueError):  # it wants more of a cache; stock will say what
        return Reads.BY_STOCK
    if trial.needs_mask or not trial.calls or not all(trial.calls.values()):
        return Reads.BY_STOCK
    if in_graphs and trial.lacks_kernel:  # what would serve instead has to read the lengths
        return Reads.NOT_IN_GRAPHS
    return Reads.GATHERED if trial.changes_keys or trial.lacks_kernel else Reads.IN_PLACE
