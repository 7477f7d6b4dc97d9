"""A layer of experts, as a dispatch, the experts' two products, and a combine."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations import moe

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.activations import GATING
from kernel_loader._patching.recording.programs import activation_of
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.torch_private import has_global_hooks

# From this many rows to an expert, joining its results with the others' costs more than the calls.
_MANY_ROWS = 16


class Projection(NamedTuple):
    """Of all the experts, stacked."""

    weight: Tensor
    bias: Tensor | None


def projections(layer: Any) -> tuple[Projection, Projection]:
    up = layer.gate_up_proj if layer.has_gate else layer.up_proj
    if not layer.has_bias:
        return Projection(up, None), Projection(layer.down_proj, None)
    up_bias = layer.gate_up_proj_bias if layer.has_gate else layer.up_proj_bias
    return Projection(up, up_bias), Projection(layer.down_proj, layer.down_proj_bias)


def fused_gate(layer: Any) -> tuple[str, ...] | None:
    """The op that computes the layer's gate, and its further arguments."""
    gate = getattr(layer._apply_gate, "__func__", None)
    if not layer.has_gate or gate is not moe._default_apply_gate:
        return None
    return None if has_global_hooks() else GATING.get(activation_of(layer.act_fn))


def run_experts(
    layer: Any, up: Projection, down: Projection, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor | None:
    """Two products for each expert that was hit, which the host must learn.

    None if an id names no expert: what that means is up to the former implementation.
    """
    if not ids.is_cpu and ((ids < 0) | (ids >= up.weight.shape[0])).any():
        return None
    try:
        rows, offsets, positions = kernel("moe_dispatch")(x, ids, up.weight.shape[0])
    except ValueError:
        return None
    spans = enumerate(itertools.pairwise(offsets.tolist()))
    found = {expert: end - start for expert, (start, end) in spans if end > start}
    hit, counts = list(found), list(found.values())
    ups, downs = (_of_experts(each, hit, layer.is_transposed) for each in (up, down))
    linear, gate = kernel("linear"), fused_gate(layer)

    parts = zip(rows.split_with_sizes(counts), ups, strict=True)
    raised = (linear(part, *matrix) for part, matrix in parts)
    if rows.shape[0] >= _MANY_ROWS * len(hit):
        inner = (_activate(layer, gate, part) for part in raised)
    else:
        inner = _activate(layer, gate, torch.cat(list(raised))).split_with_sizes(counts)
    rows = torch.cat([linear(part, *matrix) for part, matrix in zip(inner, downs, strict=True)])
    experts = _expert_of_each(rows, offsets) if layer.has_post_expert_norm else None
    return _combine(layer, rows, experts, positions, weights).to(x.dtype)


def run_grouped(
    layer: Any, up: Projection, down: Projection, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """On transformers' own grouped products. Nothing else here waits for the device."""
    rows, offsets, positions = kernel("moe_dispatch")(x, ids, up.weight.shape[0])
    ends = offsets[1:].int()
    is_needed = layer.has_bias or layer.has_post_expert_norm
    experts = _expert_of_each(rows, offsets) if is_needed else None

    def product(rows: Tensor, projection: Projection) -> Any:
        bias = None if projection.bias is None else projection.bias[experts]
        return moe._grouped_linear(rows, projection.weight, ends, bias, layer.is_transposed)

    rows = product(_activate(layer, fused_gate(layer), product(rows, up)), down)
    return _combine(layer, rows, experts, positions, weights).to(x.dtype)


def _expert_of_each(rows: Tensor, offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff(), output_size=len(rows))


def _combine(
    layer: Any, rows: Tensor, experts: Tensor | None, positions: Tensor, weights: Tensor
) -> Tensor:
    if layer.has_post_expert_norm:
        rows = layer._apply_post_expert_norm(rows, experts)
    out: Tensor = kernel("moe_combine")(rows, positions, weights)
    return out


def _of_experts(
    projection: Projection, hit: list[int], is_transposed: bool
) -> list[tuple[Tensor, ...]]:
    """The arguments of `linear` for each of these experts."""
    weights = _picked(projection.weight, hit)
    if is_transposed:
        weights = [weight.t() for weight in weights]
    if projection.bias is None:
        return [(weight,) for weight in weights]
    return list(zip(weights, _picked(projection.bias, hit), strict=True))


def _picked(stack: Tensor, hit: list[int]) -> list[Tensor]:
    """The gradient of an index is as large as the stack; `unbind` builds one for all of them."""
    each: Tensor | Sequence[Tensor] = stack.unbind() if wants_grad(stack) else stack
    return [each[expert] for expert in hit]


def _activate(layer: Any, gate: tuple[str, ...] | None, raised: Tensor) -> Any:
    if gate:
        return kernel(gate[0])(*raised.chunk(2, -1), *gate[1:])
    inner = layer._apply_gate(raised) if layer.has_gate else layer.act_fn(raised)
    return inner.to(raised.dtype)
