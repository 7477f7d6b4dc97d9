"""Admitting our attention to continuous batching, which knows only transformers' own names."""

import copy
import functools
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from kernel_loader._dispatch.warn import warn_once
from kernel_loader.integrations.transformers.attention.families import NAME
from kernel_loader.integrations.transformers.batching.trial import Reads, how_cache_is_read

_stock_init = ContinuousBatchingManager.__init__
_stock_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


def admit_to_continuous_batching() -> None:
    """Managers of models on any other attention pass through unchanged."""
    ContinuousBatchingManager.__init__ = _init
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch


@functools.wraps(_stock_init)
def _init(
    self: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    workload_hints: Any = None,
) -> None:
    settings = continuous_batching_config
    if not _is_ours(model):
        vars(self).pop("_kernel_loader_session", None)
        _stock_init(self, model, generation_config, settings, workload_hints)
        return
    reads = _choose(model, settings)
    self._kernel_loader_session = reads, (generation_config, settings, workload_hints)
    if reads is not Reads.IN_PLACE:
        _stock_init(self, model, generation_config, settings, workload_hints)
        return
    # transformers keeps block tables for flash-attn, so ours are sized here and put in afterwards.
    without_tables, with_tables = copy.copy(settings), copy.copy(settings)
    without_tables.max_blocks_per_request = 0
    initialization.resolve_using_hints(with_tables, workload_hints)
    initialization.resolve_without_hints(with_tables)
    _stock_init(self, model, generation_config, without_tables, workload_hints)
    self.continuous_batching_config.max_blocks_per_request = with_tables.max_blocks_per_request


@functools.wraps(_stock_switch)
def _switch(self: Any, model: Any, auto_switch_to_flash: bool = True) -> None:
    """Called as a manager is made, and again whenever one that was kept is reused."""
    reads, arguments = vars(self).get("_kernel_loader_session", (None, ()))
    if not _is_ours(model):
        if reads in (Reads.GATHERED, Reads.IN_PLACE):  # it has no masks, which the model now needs
            _init(self, model, *arguments)
        else:
            _stock_switch(self, model, auto_switch_to_flash)
    elif reads in (None, Reads.BY_STOCK):
        names = _names(model.config)
        parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
        model.set_attn_implementation("sdpa" if all(p._supports_sdpa for p in parts) else "eager")
        _stock_switch(self, model, auto_switch_to_flash)
        self._original_attn_impl = names  # which `stop` puts back


def _is_ours(model: Any) -> bool:
    return NAME in (config._attn_implementation for config in (model.config, _text_config(model)))


def _text_config(model: Any) -> Any:
    return model.config.get_text_config()


def _choose(model: Any, settings: Any) -> Reads:
    on_accelerator = model.device.type != "cpu"
    if on_accelerator and _gets_flash(model, settings):
        return Reads.BY_STOCK
    config = _text_config(model)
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


def _names(config: Any) -> dict[str, Any]:
    """Of the attention of each part, as `set_attn_implementation` takes them."""
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    inner = {name: _names(part) for name, part in parts.items() if part is not None}
    return {"": config._attn_implementation, **inner}
