"""A layer of experts, as a dispatch, the experts' two products, and a combine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations import moe

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.activations import GATING
from kernel_loader._patching.recording.programs import activation_of
from kernel_loader.extensions.core.modes import is_traced, wants_grad
from kernel_loader.extensions.core.torch_private import has_global_hooks
from kernel_loader.extensions.ops.experts.grouped.contract import counts_of
from kernel_loader.extensions.shared.products.activations import ACTIVATION_NAMES
from kernel_loader.nn._stacks import QuantizedStack, child_name

# From this many rows to an expert, joining its results with the others' costs more than the calls.
_MANY_ROWS = 16


class Projection(NamedTuple):
    """Of all the experts, stacked."""

    weight: Any  # a tensor as the layer holds it, or a QuantizedWeight
    bias: Tensor | None
    experts: int


def stack_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def projections(layer: Any) -> tuple[Projection, Projection]:
    up, down = stack_names(layer)
    return _projection(layer, up), _projection(layer, down)


def _projection(layer: Any, name: str) -> Projection:
    bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
    if isinstance(stack := layer._modules.get(child_name(name)), QuantizedStack):
        return Projection(stack.operand(), bias, stack.experts)
    weight = getattr(layer, name)
    return Projection(weight, bias, weight.shape[0] if weight.dim() else 0)


def fused_activation(layer: Any) -> str | None:
    """What `grouped_linear` computes in place of the layer's own activation or gate."""
    if is_traced() or has_global_hooks() or (layer.has_gate and not _has_usual_gate(layer)):
        return None
    return ACTIVATION_NAMES.get(activation_of(layer.act_fn))


def fused_gate(layer: Any) -> tuple[str, ...] | None:
    """The op that computes the layer's gate, and its further arguments."""
    if is_traced() or has_global_hooks() or not (layer.has_gate and _has_usual_gate(layer)):
        return None
    return GATING.get(activation_of(layer.act_fn))


def _has_usual_gate(layer: Any) -> bool:
    return getattr(layer._apply_gate, "__func__", None) is moe._default_apply_gate


def run_together(
    layer: Any, up: Projection, down: Projection, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """All experts in each of two calls. Python reads no value, so a replay can follow."""
    rows, offsets, positions = kernel("moe_dispatch")(x, ids, up.experts)

    def product(rows: Tensor, projection: Projection, *after: Any) -> Any:
        weight = projection.weight
        weight = weight.mT if layer.is_transposed and isinstance(weight, Tensor) else weight
        return kernel("grouped_linear")(rows, weight, offsets, projection.bias, *after)

    if not wants_grad(rows) and (activation := fused_activation(layer)):
        inner = product(rows, up, activation, layer.has_gate)
    else:
        inner = _activate(layer, fused_gate(layer), product(rows, up))
    rows = product(inner, down)
    experts = _expert_of_each(rows, offsets) if layer.has_post_expert_norm else None
    return _combine(layer, rows, experts, positions, weights).to(x.dtype)


def run_apart(
    layer: Any, up: Projection, down: Projection, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Two products for each expert that was hit, which the host must learn."""
    rows, offsets, positions = kernel("moe_dispatch")(x, ids, up.experts)
    found = counts_of(offsets)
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
    rows, offsets, positions = kernel("moe_dispatch")(x, ids, up.experts)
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
