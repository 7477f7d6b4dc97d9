"""`quantize`."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from kernel_loader._patching.classes import unpatch_layer
from kernel_loader._patching.libraries import models_of
from kernel_loader._patching.patch import check_replay, patch
from kernel_loader._patching.quantizing.choice import choose
from kernel_loader._patching.quantizing.heads import emphasis_from
from kernel_loader._patching.quantizing.layers import (
    NOT_QUANTIZED,
    formats_of,
    matrix_of,
    to_blocks,
)
from kernel_loader._patching.quantizing.recipes import checked_recipe, usual_formats
from kernel_loader._patching.quantizing.rules import rules_of
from kernel_loader._patching.replaying import switch_replay
from kernel_loader.extensions.shared.blocks.encoding import check_values, encode
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._attention import hold_projections
from kernel_loader.nn._stacks import Stack

Model = TypeVar("Model")
_RUN_ROWS = 1024


def quantize(
    model: Model,
    format: str = "q8_0",
    *,
    skip: str | Iterable[str] = (),
    replay: bool | None = None,
) -> Model:
    """Keep the weights of linear layers and embeddings in blocks, and `patch` the model.

    Changes a module, or those of a pipeline, in place and returns it. `format` is a block format,
    or the mix "q4_k_m". `skip` holds names or globs of modules that stay in floats, with all that
    is in them. `replay` is as for `patch`.
    """
    models = models_of(model)
    root = models[""] if "" in models else ModuleDict(models)
    recipe = checked_recipe(format)
    check_replay(replay)
    rules = rules_of(root)
    for each in rules:
        each.check(root)
    groups, formats, norms, projections, reasons = choose(root, recipe, skip, rules)
    for name, group in groups.items():
        _check_values(name, group[0].weight, formats[name])
    if not groups and usual_formats(recipe).isdisjoint(formats_of(root).values()):
        warnings.warn(f"quantize found no layer that it can put in {recipe}", stacklevel=2)

    switch_replay(root, False)  # its snapshots would keep the float weights
    for attention, layers in projections.items():
        unpatch_layer(attention)
        vars(attention).pop(NOT_QUANTIZED, None)
        hold_projections(attention, layers)
    for name, group in groups.items():
        _swap(group, formats[name], emphasis_from(norms[name].weight) if name in norms else None)
    for layer, reason in reasons.items():
        vars(layer)[NOT_QUANTIZED] = reason
    for each in rules:
        each.mark(root)
    for part in models.values():
        patch(part, replay=replay)
    return model


def _swap(group: list[Module], format: str, emphasis: Tensor | None) -> None:
    """The float weight is freed on return, before the next is read."""
    matrix = matrix_of(group[0])
    with torch.inference_mode(False):  # or no gradient could pass through the layer later
        weight = _exactly_in_mxfp4(matrix) if isinstance(group[0], Stack) else None
        if emphasis is not None:
            encoded = functools.partial(encode, format=format, emphasis=emphasis)
            weight = QuantizedWeight._from_rows(matrix, encoded, format, matrix.shape[1])
        to_blocks(group, weight or QuantizedWeight.quantize(matrix, format), matrix.dtype)


def _exactly_in_mxfp4(matrix: Tensor) -> QuantizedWeight | None:
    """transformers unpacks gpt-oss's experts where it has no kernel. No format is smaller."""
    blocks = []
    for rows in matrix.detach().tensor_split([1, *range(_RUN_ROWS, len(matrix), _RUN_ROWS)]):
        found = QuantizedWeight.quantize(rows, "mxfp4")
        if not torch.equal(found.dequantize(), rows.float()):
            return None
        blocks.append(found.to_gguf())
    return QuantizedWeight.from_gguf(torch.cat(blocks), "mxfp4")


def _check_values(name: str, weight: Any, format: str) -> None:
    try:
        check_values(weight, format)
    except ValueError as error:
        raise ValueError(f"model cannot be quantized at {name}: {error}") from None
