"""Switching a loaded model to our attention, and back."""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader.integrations.transformers.attention.coverage import refusal, tell_if_unserved
from kernel_loader.integrations.transformers.attention.families import NAME

_FORMER_ATTENTION = "_kernel_loader_former_attention"  # pickles hold this name


def switch_attention(model: Module) -> None:
    _switch(model)
    tell_if_unserved(model)


def _switch(module: Any) -> None:
    """A model switches only as a whole, since its parts hand masks to one another."""
    if isinstance(module, PreTrainedModel) and refusal(module.config):
        return
    models = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    if not isinstance(module, PreTrainedModel) or not all(map(_takes_any_attention, models)):
        for child in module.children() if models else ():
            _switch(child)
        return
    configs = {id(config): config for model in models for config in _configs(model.config)}
    former = [(c, c._attn_implementation) for c in configs.values()]
    former = [(config, name) for config, name in former if name != NAME]
    if former:
        module.set_attn_implementation(NAME)
        vars(module)[_FORMER_ATTENTION] = former + vars(module).get(_FORMER_ATTENTION, [])


def _takes_any_attention(model: Any) -> bool:
    """One that supports only eager attention may compute with its additive mask."""
    declared = model._supports_sdpa or model._supports_attention_backend
    return bool(declared and model._can_set_attn_implementation() and not refusal(model.config))


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (child := getattr(config, name, None)) is not None:
            yield from _configs(child)


def restore_attention(model: Module) -> None:
    for module in model.modules():
        for config, former in vars(module).pop(_FORMER_ATTENTION, ()):
            if config._attn_implementation == NAME:
                config._attn_implementation_internal = former  # the setter would recurse
