"""`quantize`."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader._patching.libraries import models_of
from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.choice import choose
from kernel_loader._patching.quantizing.layers import (
    NOT_QUANTIZED,
    matrix_of,
    to_blocks,
)
from kernel_loader.extensions.shared.blocks.encoding import ENCODERS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight, format_named
from kernel_loader.integrations.transformers.quantized.quantizer import (
    BlockQuantizer,
    formats_of,
    mark_quantized,
)

Model = TypeVar("Model")


def quantize(model: Model, format: str = "q8_0", *, skip: str | Iterable[str] = ()) -> Model:
    """Keep the weights of linear layers in blocks of "q8_0" or "q4_0", and `patch` the model.

    Changes the model, or a pipeline's, in place and returns it. `skip` holds names or globs of
    modules that stay in floats, with all that is in them.
    """
    root = next(iter(models_of(model).values()))
    format = format_named(format, ENCODERS)
    outermost = list(_outermost(root))
    for part in outermost:
        _check_no_other_quantizer(part)
    groups, reasons = choose(root, format, skip)
    names = {layer: name for name, layer in root.named_modules()}
    for first, *_ in groups:
        _check_values(f"{names[first]}.weight".lstrip("."), first.weight, format)
    if not groups and format not in formats_of(root).values():
        warnings.warn(f"quantize found no layer that it can put in {format}", stacklevel=2)

    for group in groups:
        _swap(group, format)
    for layer, reason in reasons.items():
        vars(layer)[NOT_QUANTIZED] = reason
    for part in outermost:
        mark_quantized(part)
    patch(root)
    return model


def _swap(group: list[Module], format: str) -> None:
    """The float weight is freed on return, before the next is read."""
    matrix = matrix_of(group[0])
    with torch.inference_mode(False):  # or no gradient could pass through the layer later
        to_blocks(group, QuantizedWeight.quantize(matrix, format), matrix.dtype)


def _outermost(module: Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _check_no_other_quantizer(model: PreTrainedModel) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, BlockQuantizer):
        raise ValueError(
            f"model is already quantized by {type(quantizer).__name__}; load it in floats first"
        )


def _check_values(name: str, weight: Any, format: str) -> None:
    """Only its extremes can make a weight fail, so one block of them stands for it."""
    extremes = torch.stack(torch.aminmax(weight.detach()))
    try:
        QuantizedWeight.quantize(extremes.repeat(1, 16), format)
    except ValueError as error:
        raise ValueError(f"model cannot be quantized at {name}: {error}") from None
