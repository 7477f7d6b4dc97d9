"""Admitting our attention to continuous batching, which knows only transformers' own names."""

import functools
from typing import Any

from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from kernel_loader.integrations.transformers.configs import NAME
from kernel_loader.integrations.transformers.probing import argument, require, steps_aside

require(
    "transformers.generation.continuous_batching:ContinuousBatchingManager.switch_to_cb_friendly_attn"
)
_stock_init = ContinuousBatchingManager.__init__
_stock_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
_SERVED = "_kernel_loader_arguments"  # on a manager that builds no masks: those it was made with


def admit_to_continuous_batching() -> None:
    """Managers of models on any other attention pass through unchanged."""
    ContinuousBatchingManager.__init__ = _init
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch


@functools.wraps(_stock_init)
def _init(self: Any, *args: Any, **keywords: Any) -> None:
    vars(self).pop(_SERVED, None)
    model, make = _model_among(args, keywords), None
    if _is_ours(model):
        with steps_aside("continuous batching runs on transformers' attention"):
            from kernel_loader.integrations.transformers.batching import continuous

            settings, hints = (
                argument(_stock_init, name, self, *args, **keywords)
                for name in ("continuous_batching_config", "workload_hints")
            )
            make = continuous.way_to_serve(model, settings, hints)
    if make is None:
        _stock_init(self, *args, **keywords)
        return

    def init_with(other: Any) -> None:
        given = {name: other if x is settings else x for name, x in keywords.items()}
        _stock_init(self, *(other if x is settings else x for x in args), **given)

    vars(self)[_SERVED] = args, keywords
    make(self, init_with)


@functools.wraps(_stock_switch)
def _switch(self: Any, *args: Any, **keywords: Any) -> Any:
    """Called as a manager is made, and again whenever one that was kept is reused."""
    model = _model_among(args, keywords)
    if (arguments := vars(self).get(_SERVED)) is not None:
        # A model that has left our attention needs masks.
        return None if _is_ours(model) else _init(self, *arguments[0], **arguments[1])
    if not _is_ours(model):
        return _stock_switch(self, *args, **keywords)
    names = _names(model.config)
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    model.set_attn_implementation("sdpa" if all(p._supports_sdpa for p in parts) else "eager")
    result = _stock_switch(self, *args, **keywords)
    self._original_attn_impl = names  # which `stop` puts back
    return result


def _model_among(args: Any, keywords: dict[str, Any]) -> Any:
    return next((x for x in (*args, *keywords.values()) if hasattr(x, "named_modules")), None)


def _is_ours(model: Any) -> bool:
    if (config := getattr(model, "config", None)) is None:
        return False
    # If only its decoder was patched, that has a view of the config.
    own = {id(vars(each)) for each in (config, config.get_text_config())}
    held = (part.config for part in model.modules() if isinstance(part, PreTrainedModel))
    configs = (config.get_text_config(), *(each for each in held if id(vars(each)) in own))
    return any(getattr(each, "_attn_implementation", None) == NAME for each in configs)


def _names(config: Any) -> dict[str, Any]:
    """Of the attention of each part, as `set_attn_implementation` takes them."""
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    inner = {name: _names(part) for name, part in parts.items() if part is not None}
    return {"": config._attn_implementation, **inner}
