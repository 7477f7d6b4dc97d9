"""Switching a loaded model to our attention, and back."""

from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader._patching.libraries import outermost
from kernel_loader.integrations.transformers.attention.coverage import refusal, tell_if_unserved
from kernel_loader.integrations.transformers.configs import (
    ATTENTION,
    NAME,
    own_configs,
    with_parts,
    withdraw_choice,
)
from kernel_loader.integrations.transformers.model_class import (
    needs_to_hand_down,
    unwrap_class_if_idle,
    wrap_class,
)

UNSERVED = "models keep transformers' own attention"
_FORMER_ATTENTION = "_kernel_loader_former_attention"  # pickles of 0.1.0 hold it


def switch_attention(model: Module) -> None:
    for top in outermost(model, PreTrainedModel):
        own_configs(top)
        _switch(top)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and needs_to_hand_down(part):
            wrap_class(part)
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
    configs = (config for model in models for config in with_parts(model.config))
    if any(config._attn_implementation != NAME for config in configs):
        module.set_attn_implementation(NAME)


def _takes_any_attention(model: Any) -> bool:
    """One that supports only eager attention may compute with its additive mask."""
    declared = model._supports_sdpa or model._supports_attention_backend
    return bool(declared and model._can_set_attn_implementation() and not refusal(model.config))


def restore_attention(model: Module) -> None:
    for module in model.modules():
        for config, former in vars(module).pop(_FORMER_ATTENTION, ()):
            if getattr(config, ATTENTION) == NAME:
                setattr(config, ATTENTION, former)
    withdraw_choice(model, ATTENTION)
    for module in model.modules():
        unwrap_class_if_idle(module)
