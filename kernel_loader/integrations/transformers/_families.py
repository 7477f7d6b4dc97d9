"""Which masks a family of models can be given.

transformers lets any model take a registered attention name. One that was written only for eager
attention adds the mask to its scores, and would be silently wrong with a bool mask or with none.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from kernel_loader._warn import warn_once

# They lack SDPA only because it has no soft cap or sinks, and are tested with its masks.
_TESTED = ("gemma2", "gpt_oss")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_sdpa_masks(config_class: type) -> bool:
    """Whether masks may be bool, and left out where the layer's own causality says it all."""
    return _takes_sdpa_masks(config_class)


@functools.cache
def _takes_sdpa_masks(config_class: type) -> bool:
    models = _models_of(config_class)
    if not models:
        return True
    served = [model for model in models if _calls_attention_interface(model)]
    if not served and not any(model._supports_attention_backend for model in models):
        message = (
            f"the models of {config_class.__name__} compute attention themselves, "
            'so attn_implementation="kernel_loader" does not speed them up'
        )
        warn_once(config_class, message)
        return False
    tested = getattr(config_class, "model_type", None) in _TESTED
    return tested or any(model._supports_sdpa for model in served or models)


def _models_of(config_class: type) -> list[Any]:
    models = list(_subclasses(transformers.PreTrainedModel))
    for base in config_class.__mro__:
        if base is transformers.PreTrainedConfig:
            break
        if own := [model for model in models if model.config_class is base]:
            return own
    return []


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _calls_attention_interface(model: type) -> bool:
    bases = (base for base in model.__mro__ if base is not transformers.PreTrainedModel)
    modules = (sys.modules.get(base.__module__) for base in bases)
    shared = sys.modules[transformers.PreTrainedModel.__module__]
    return any(m is not shared and hasattr(m, "ALL_ATTENTION_FUNCTIONS") for m in modules)
