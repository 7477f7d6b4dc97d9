"""`generate` gives a patched model a cache that grows in place, unless the caller has one."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from kernel_loader._replay.capture import has_graphs
from kernel_loader._replay.shelf import Shelf
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader.extensions.core.waiting import is_host
from kernel_loader.integrations.transformers.configs import NAME
from kernel_loader.integrations.transformers.generate.cache import grow_in_place
from kernel_loader.integrations.transformers.generate.switch import SAMPLES
from kernel_loader.integrations.transformers.probing import require

require("transformers:GenerationMixin._prepare_cache_for_generation")

_CACHES = (DynamicCache, EncoderDecoderCache)


def install() -> None:
    """Once for the process. It acts on the models that have the attribute `SAMPLES`."""
    stock = GenerationMixin._prepare_cache_for_generation
    if not hasattr(stock, SAMPLES):
        GenerationMixin._prepare_cache_for_generation = _wrapped(stock)


def _wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def _prepare_cache_for_generation(self: Any, *args: Any, **kwargs: Any) -> Any:
        if SAMPLES not in vars(self) or _is_compiled(self) or not _takes_strided_keys(self):
            return stock(self, *args, **kwargs)
        shelf = None
        if not is_host(device := self.device):  # where it serves only to let graphs run
            if REPLAY not in vars(self) or not has_graphs(device) or _is_spread(self):
                return stock(self, *args, **kwargs)
            shelf = vars(self)[REPLAY].shelf
        inputs = next((each for each in (*args, *kwargs.values()) if type(each) is dict), {})
        given = [value for value in inputs.values() if isinstance(value, _CACHES)]
        result = stock(self, *args, **kwargs)
        for cache in () if given else inputs.values():
            if type(cache) is EncoderDecoderCache:
                _swap_layers(cache.self_attention_cache, shelf, "self")
                _swap_layers(cache.cross_attention_cache, shelf, "cross")
            _swap_layers(cache, shelf, "self")
        return result

    setattr(_prepare_cache_for_generation, SAMPLES, True)
    return _prepare_cache_for_generation


def _swap_layers(cache: Any, shelf: Shelf | None, part: str) -> None:
    if type(cache) is DynamicCache and not cache.offloading:
        grow_in_place(cache, shelf, part)


def _takes_strided_keys(model: Any) -> bool:
    """The stock cache gives contiguous keys, which a model's own attention may count on."""
    config, replay = model.config.get_text_config(decoder=True), vars(model).get(REPLAY)
    is_known = type(config).__module__.startswith("transformers.") or (replay and replay.any_code)
    return bool(is_known and config._attn_implementation == NAME)


def _is_spread(model: Any) -> bool:
    return len({*getattr(model, "hf_device_map", {}).values()}) > 1


def _is_compiled(model: Any) -> bool:
    return is_compiling() or "forward" in vars(model) or model._compiled_call_impl is not None
