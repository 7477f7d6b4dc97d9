"""Which masks a family of models can be given.

transformers lets any model take a registered attention name. One that was written only for eager
attention adds the mask to its scores, and would be silently wrong with a bool mask or with none.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from kernel_loader._dispatch.warn import warn_once
from kernel_loader.integrations.transformers.attention.code import (
    family_calls_interface,
    family_tests_for_sdpa,
)
from kernel_loader.integrations.transformers.configs import NAME

OWN_ATTENTION = "compute attention themselves"
# They lack SDPA only because it has no soft cap or sinks, and are tested with its masks.
_TESTED = ("gemma2", "gpt_oss")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_sdpa_masks(config_class: type) -> bool:
    """Whether masks may be bool, and left out where the layer's own causality says it all."""
    return _takes_sdpa_masks(config_class)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_causal_masks(config_class: type) -> bool:
    """Whether it allows for a missing mask only under the name "sdpa".

    Under any other name Gemma 4 drops early queries, and only a mask shows where the rest stand.
    """
    return _needs_causal_masks(config_class)


def warn_unserved(kind: type, reasons: dict[str, str]) -> None:
    """Gives the reason for each subject, once for all the configs of one stock family."""
    told = "; ".join(
        f"{' and '.join(name for name in reasons if reasons[name] == why)} {why}"
        for why in dict.fromkeys(reasons.values())
    )
    family = kind.__module__ if kind.__module__.startswith("transformers.models.") else kind
    warn_once(family, f'{told}, so attn_implementation="{NAME}" does not speed them up')


@functools.cache
def _needs_causal_masks(config_class: type) -> bool:
    return any(map(family_tests_for_sdpa, _models_of(config_class)))


@functools.cache
def _takes_sdpa_masks(config_class: type) -> bool:
    models = _models_of(config_class)
    if not models:
        return True
    served = [model for model in models if family_calls_interface(model)]
    if not served and not any(model._supports_attention_backend for model in models):
        if not any(model._supports_sdpa for model in models):  # DPR, say, only wraps a BERT
            subject = f"the models of {config_class.__name__}"
            warn_unserved(config_class, {subject: OWN_ATTENTION})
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
