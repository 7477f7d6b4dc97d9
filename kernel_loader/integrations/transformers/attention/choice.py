"""Registering our attention, and deciding for each model that asks for it."""

import functools
from typing import Any

import transformers

from kernel_loader.integrations.transformers.attention.code import (
    drops_keywords,
    picks_layers_by_name,
)
from kernel_loader.integrations.transformers.attention.coverage import refusal, tell_at_first_call
from kernel_loader.integrations.transformers.attention.keywords import hand_down_to_recomputations
from kernel_loader.integrations.transformers.attention.switch import UNSERVED
from kernel_loader.integrations.transformers.configs import ATTENTION, NAME, require_field
from kernel_loader.integrations.transformers.model_class import stock_class, wrap_class
from kernel_loader.integrations.transformers.probing import argument, require, steps_aside

require("transformers:PreTrainedModel.get_correct_attn_implementation")
_stock_choice = transformers.PreTrainedModel.get_correct_attn_implementation


def register_attention() -> bool:
    """Whether it fits this release. If not, a model that asks for our name gets its default."""
    transformers.PreTrainedModel.get_correct_attn_implementation = _choose
    with steps_aside(UNSERVED):
        from kernel_loader.integrations.transformers.attention.function import attention
        from kernel_loader.integrations.transformers.attention.masks import make_mask

        require_field(ATTENTION)
        require(
            "transformers:AttentionInterface.register",
            "transformers:AttentionMaskInterface.register",
            "transformers:PreTrainedModel._can_set_attn_implementation",
            "transformers:PreTrainedModel._supports_attention_backend",
            "transformers:PreTrainedModel._supports_sdpa",
            "transformers:PreTrainedModel.set_attn_implementation",
        )
        transformers.AttentionInterface.register(NAME, attention)
        transformers.AttentionMaskInterface.register(NAME, make_mask)
        hand_down_to_recomputations()
        return True
    return False


@functools.wraps(_stock_choice)
def _choose(self: Any, *args: Any, **keywords: Any) -> Any:
    """The one place that sees every model which asks for our name, even one that ignores it."""
    if not any(isinstance(x, str) and x == NAME for x in (*args, *keywords.values())):
        return _stock_choice(self, *args, **keywords)
    is_being_built = argument(_stock_choice, "is_init_check", self, *args, **keywords)
    name = _name_for(self, bool(is_being_built))

    def renamed(x: Any) -> Any:
        return name if isinstance(x, str) and x == NAME else x

    return _stock_choice(self, *map(renamed, args), **{k: renamed(x) for k, x in keywords.items()})


def _name_for(model: Any, is_being_built: bool) -> str | None:
    """None stands for the model's default."""
    if not register_attention():
        return None
    tell_at_first_call(model)
    if getattr(model.config, "output_attentions", False):
        return "eager"
    if refusal(model.config) or (is_being_built and picks_layers_by_name(stock_class(model))):
        return None
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and drops_keywords(stock_class(part)):
            wrap_class(part)
    return NAME
