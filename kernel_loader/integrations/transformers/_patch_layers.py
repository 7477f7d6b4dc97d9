"""What patched layers run. A call that ours would not treat alike goes to the stock code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module
from transformers import activations
from transformers.pytorch_utils import Conv1D

from kernel_loader import nn
from kernel_loader._ops import kernel
from kernel_loader.integrations.transformers._patch_formulas import (
    GatedFormula,
    RmsFormula,
    gated_formula,
    rms_formula,
)
from kernel_loader.nn._layers import is_decoding_step

Forward = Callable[..., Any]

_TORCH_LAYERS: dict[type[Module], Forward] = {
    torch.nn.Linear: nn.Linear.forward,
    torch.nn.LayerNorm: nn.LayerNorm.forward,
    torch.nn.RMSNorm: nn.RMSNorm.forward,
}
_SILUS = (torch.nn.SiLU, getattr(activations, "SiLUActivation", torch.nn.SiLU))
_GELUS: dict[type, str] = {
    getattr(activations, name): approximate
    for name, approximate in {
        "GELUActivation": "none",
        "GELUTanh": "tanh",
        "NewGELUActivation": "tanh",
        "FastGELUActivation": "tanh",
    }.items()
    if hasattr(activations, name)
}
_LEAST_GELU_ELEMENTS = 1 << 15  # below this, one call of torch's costs less than our checks


def forward_for(stock: type[Module]) -> Forward | None:
    """The replacement of this very class's `forward`; a subclass may mean something else."""
    if stock in _TORCH_LAYERS:
        return _TORCH_LAYERS[stock]
    if stock is Conv1D:
        return _transposed_linear()
    if stock in _GELUS:
        return _gelu(stock)
    if norm := rms_formula(stock):
        return _with_stock_keywords(_rms_norm(stock, norm), stock)
    if gated := gated_formula(stock):
        return _with_stock_keywords(_gated_mlp(stock, gated), stock)
    return None


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' next-token loss, with no float32 copy of the logits."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels, (-1, 1), value=ignore_index)
    loss: Tensor = kernel("cross_entropy")(
        logits.reshape(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _with_stock_keywords(ours: Forward, stock: type[Module]) -> Forward:
    """Families name the one argument differently, and a few pass it by that name."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        return stock.forward(self, *args, **keywords) if keywords else ours(self, *args)

    return forward


def _transposed_linear() -> Forward:
    def forward(self: Any, x: Tensor) -> Any:  # named so, since a bound method pickles by name
        if is_decoding_step(x):
            return Conv1D.forward(self, x)
        return kernel("linear")(x, self.weight.t(), self.bias)

    return forward


def _gelu(stock: type[Module]) -> Forward:
    approximate = _GELUS[stock]

    def forward(self: Any, input: Tensor) -> Any:
        if is_compiling() or not input.is_cpu or input.numel() < _LEAST_GELU_ELEMENTS:
            return stock.forward(self, input)
        ones = input.new_ones(input.shape[-1]).expand_as(input)
        return kernel("gelu_and_mul")(input, ones, approximate)

    return forward


def _rms_norm(stock: type[Module], formula: RmsFormula) -> Forward:
    eps_name, offset = formula

    def forward(self: Any, x: Tensor) -> Any:
        weight = self.weight
        # Families disagree on the result's dtype when these two differ.
        if weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
            return stock.forward(self, x)
        if offset:
            weight = weight.float() + offset
        return kernel("rms_norm")(x, weight, getattr(self, eps_name))

    return forward


def _gated_mlp(stock: type[Module], formula: GatedFormula) -> Forward:
    activation_name, joined = formula

    def forward(self: Any, x: Tensor) -> Any:
        activation = getattr(self, activation_name)
        kind = getattr(type(activation), "_stock_class", type(activation))
        if is_decoding_step(x) or not (kind in _SILUS or kind in _GELUS) or _has_hooks(activation):
            return stock.forward(self, x)
        gate, up = (
            self.gate_up_proj(x).chunk(2, -1) if joined else (self.gate_proj(x), self.up_proj(x))
        )
        if gate.dtype != up.dtype:
            return self.down_proj(activation(gate) * up)
        if kind in _SILUS:
            return self.down_proj(kernel("silu_and_mul")(gate, up))
        return self.down_proj(kernel("gelu_and_mul")(gate, up, _GELUS[kind]))

    return forward


def _has_hooks(module: Module) -> bool:
    """Fusing would skip the module's call, and with it these."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
