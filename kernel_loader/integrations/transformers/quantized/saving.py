"""`save_pretrained`, for any model that has a quantized layer.

A quantizer's own hook would not do. It is not given the caller's `state_dict`, and a model of
which only a part was quantized has no quantizer.
"""

import functools
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from kernel_loader._patching.quantizing.checkpoints import (
    METHOD,
    checkpoint_of,
    needs_our_save,
    replaced,
)


@functools.cache
def wrap_save_pretrained() -> None:
    stock = PreTrainedModel.save_pretrained
    names = [*inspect.signature(stock).parameters][1:]
    place = names.index("state_dict") if "state_dict" in names else len(names)

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **keywords: Any) -> Any:
        is_placed = len(args) > place
        given = args[place] if is_placed else keywords.get("state_dict")
        if not needs_our_save(self, getattr(self.config, "quantization_config", None), given):
            return stock(self, *args, **keywords)
        state, formats = checkpoint_of(self, self.state_dict() if given is None else given)
        _drop_tied_copies(self, state, formats)
        if is_placed:
            args = (*args[:place], state, *args[place + 1 :])
        else:
            keywords["state_dict"] = state
        config = {"quant_method": METHOD, "formats": formats} if formats else None
        # An older layout may split or transpose a weight, which blocks cannot be.
        with (
            replaced(self, hf_quantizer=None, _weight_conversions=[]),
            replaced(self.config, quantization_config=config),
        ):
            return stock(self, *args, **keywords)

    PreTrainedModel.save_pretrained = save_pretrained


def _drop_tied_copies(model: Any, state: dict[str, Any], formats: dict[str, str]) -> None:
    for copied, source in getattr(model, "all_tied_weights_keys", {}).items():
        ours, theirs = (formats.get(key.removesuffix(".weight")) for key in (copied, source))
        are_alike = ours and ours == theirs and copied in state and source in state
        if are_alike and torch.equal(state[copied], state[source]):
            del state[copied]
