"""How continuous batching is served for a model that is on our attention.

Steps in which every request decodes one token read the cache in place. Others, and all steps of a
model with sliding layers or a latent cache, are one packed call on keys that transformers copies.
Soft caps apply as in `generate`, though transformers' own "paged|eager" drops them.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import initialization
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from kernel_loader._dispatch.warn import warn_once
from kernel_loader.integrations.transformers.batching.trial import Reads, how_cache_is_read
from kernel_loader.integrations.transformers.probing import require

_HOME = "transformers.generation.continuous_batching.initialization"
require(f"{_HOME}:resolve_using_hints", f"{_HOME}:resolve_without_hints")
_SETTINGS = (
    "auto_switch_to_flash cuda_graph_booleans kv_padding_interval_size max_blocks_per_request "
    "q_padding_interval_size use_cuda_graph"
)

Init = Callable[[Any], None]  # runs the manager's own `__init__` with these settings


def way_to_serve(model: Any, settings: Any, hints: Any) -> Callable[[Any, Init], None] | None:
    """What sets a manager up for our attention. None if transformers' own has to serve."""
    if missing := [name for name in _SETTINGS.split() if not hasattr(settings, name)]:
        raise ImportError(f"the settings of continuous batching have no {missing[0]}")
    reads = _choose(model, settings)
    if reads is Reads.GATHERED:
        return lambda _, init: init(settings)
    return functools.partial(_with_tables, settings, hints) if reads is Reads.IN_PLACE else None


def _with_tables(settings: Any, hints: Any, manager: Any, init: Init) -> None:
    """transformers keeps block tables for flash-attn, so ours are sized here and put in later."""
    without_tables, with_tables = copy.copy(settings), copy.copy(settings)
    without_tables.max_blocks_per_request = 0
    initialization.resolve_using_hints(with_tables, hints)
    initialization.resolve_without_hints(with_tables)
    init(without_tables)
    manager.continuous_batching_config.max_blocks_per_request = with_tables.max_blocks_per_request


def _choose(model: Any, settings: Any) -> Reads:
    on_accelerator = model.device.type != "cpu"
    if on_accelerator and _gets_flash(model, settings):
        return Reads.BY_STOCK
    config = model.config.get_text_config()
    kinds = set(group_layers_by_attn_type(config))  # raises for layers that it cannot cache
    in_graphs = on_accelerator and _wants_graphs(settings)
    reads = how_cache_is_read(model.eval(), in_graphs)  # the manager is about to call eval too
    if reads is Reads.NOT_IN_GRAPHS:
        return Reads.BY_STOCK
    if reads is Reads.BY_STOCK:
        message = f"in continuous batching, {type(model).__name__} runs on transformers' attention"
        warn_once(message, f"{message}, because its layers need a dense mask")
    has_tables = kinds == {"full_attention"} and getattr(config, "kv_lora_rank", None) is None
    return Reads.GATHERED if reads is Reads.IN_PLACE and not has_tables else reads


def _wants_graphs(settings: Any) -> bool:
    if settings.use_cuda_graph is None:
        return bool(settings.q_padding_interval_size or settings.kv_padding_interval_size)
    return any(settings.cuda_graph_booleans)


def _gets_flash(model: Any, settings: Any) -> bool:
    """Then the stock model also gets graphs, and is faster."""
    is_half = model.dtype in (torch.float16, torch.bfloat16)
    if not (is_half and settings.auto_switch_to_flash and model._supports_flash_attn):
        return False
    finders = (is_flash_attn_3_available, is_flash_attn_2_available)
    return any(is_available(kernels_fallback_ok=True) for is_available in finders)
