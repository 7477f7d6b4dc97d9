"""A call that asks for the attention's weights, which only the model's own eager code has."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.warn import warn_once
from kernel_loader.extensions.core.torch_private import constant_result
from kernel_loader.integrations.transformers.attention.code import eager_attention_of
from kernel_loader.integrations.transformers.configs import NAME


def has_eager_attention(layer: Any) -> bool:
    return _eager_attention(type(layer)) is not None


def attend_eagerly(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **keywords: Any
) -> Any:
    """`mask` says all that is hidden. A keyword that is None counts as not given."""
    file, name, takes, needs = _eager_attention(type(layer))  # type: ignore[misc]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    given = {
        keyword: x
        for keyword, x in keywords.items()
        if keyword in needs or (x is not None and (takes is None or keyword in takes))
    }
    return getattr(sys.modules[file], name)(layer, query, key, value, mask, **given)


@constant_result
def _eager_attention(kind: type) -> tuple[str, str, tuple[str, ...] | None, tuple[str, ...]] | None:
    """Its module and name, the keywords that it takes unless it takes any, and those it needs."""
    if (found := eager_attention_of(kind)) is None:
        warn_once(
            ("output_attentions", kind),
            f'{kind.__name__} has no eager attention that attn_implementation="{NAME}" could ask '
            'for the weights of output_attentions=True; use "eager" to see them',
        )
        return None
    parameters = inspect.signature(getattr(sys.modules[found[0]], found[1])).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    needs = tuple(name for name, each in parameters.items() if each.default is each.empty)
    return *found, None if takes_any else tuple(parameters), needs
