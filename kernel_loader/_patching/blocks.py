"""Layers that are made of others: MLPs, and blocks with a residual."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from kernel_loader._dispatch.ops import call_if
from kernel_loader._patching.activations import GATING, activation_of
from kernel_loader._patching.formulas import (
    GatedFormula,
    bare_forward,
    rms_formula,
)
from kernel_loader._patching.norms import fits_rms_rows
from kernel_loader._patching.products import (
    MARK,
    called,
    has_own_hooks,
    is_plain_inference,
    project,
    stock_class,
)
from kernel_loader.extensions.core.torch_private import has_global_hooks
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside, layer_check
from kernel_loader.nn._torch_serves import torch_serves

Forward = Callable[..., Any]


def gated_mlp(stock: type[Module], formula: GatedFormula) -> Forward:
    inputs, activation_name, later = formula

    def forward(self: Any, x: Tensor) -> Any:
        children = self._modules
        activation = children.get(activation_name)
        code = activation_of(activation)
        if code is None or code not in GATING or not is_plain(x) or has_global_hooks():
            return stock.forward(self, x)
        op, *approximate = GATING[code]
        if torch_serves(op, x):
            return stock.forward(self, x)
        is_inference, fused = is_plain_inference(x), None
        if is_inference and len(inputs) == 2:
            fused = project(x, [children.get(name) for name in inputs], code, gated=True)
        if fused is None:
            both = [getattr(self, name)(x) for name in inputs]
            gate, up = both if len(both) == 2 else both[0].chunk(2, -1)
            x = call_if(op, _fits_gating, None, gate, up, *approximate)
            x = activation(gate) * up if x is None else x
        else:
            x = fused[0]
        for name in later:
            layer = children[name] if name in children else getattr(self, name)
            x = called(layer, x) if is_inference else layer(x)
        return x

    return forward


@layer_check
def _fits_gating(_: None, gate: Any, up: Any, *approximate: str) -> bool:
    if not (is_plain(gate) and is_plain_beside(up, gate)):
        return False
    return gate.dtype in NARROW_DTYPES and up.dtype is gate.dtype and up.shape == gate.shape


def chain(stock: type[Module], names: tuple[str, ...]) -> Forward:
    """A linear layer, an activation, and any others after them."""
    first, second, *later = names

    def forward(self: Any, x: Tensor) -> Any:
        if is_plain_inference(x):
            children = self._modules
            code = activation_of(children.get(second))
            if code is not None and (fused := project(x, (children.get(first),), code)):
                x = fused[0]
                for name in later:
                    x = called(getattr(self, name), x)
                return x
        return stock.forward(self, x)

    return forward


def normed_sum(stock: type[Module]) -> Forward:
    """LayerNorm(dropout(dense(x)) + residual), as in BERT."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if len(args) == 2 and not keywords and is_plain_inference(args[0]):
            (x, residual), children = args, self._modules
            dropout = children.get("dropout")
            is_idle = type(dropout) is torch.nn.Dropout and not (dropout.training and dropout.p)
            alike = type(residual) is Tensor and residual.shape[:-1] == x.shape[:-1]
            if is_idle and alike and is_plain_inference(residual) and not has_own_hooks(dropout):
                total = project(x, (children.get("dense"),), residual=residual)
                if total is not None:
                    return self.LayerNorm(total[0])
        return stock.forward(self, *args, **keywords)

    return forward


def decoder_layer(stock: type[Module], defaults: dict[str, Any]) -> Forward:
    """Attention, then an MLP, each on a normed input, and added to it."""
    old_keywords = bare_forward(stock)[1]

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        is_usual = (
            len(args) == 1 and is_plain(args[0]) and not torch_serves("add_rms_norm", args[0])
        )
        if is_compiling() or not is_usual or not old_keywords.isdisjoint(keywords):
            return stock.forward(self, *args, **keywords)
        x, children = args[0], self._modules
        entry = _shortest_entry if is_plain_inference(x) else _own_entry
        normed = entry(children["input_layernorm"])(x)
        attended, _ = entry(children["self_attn"])(hidden_states=normed, **defaults | keywords)
        normed, x = _added_and_normed(children["post_attention_layernorm"], attended, x)
        return x + entry(children["mlp"])(normed)

    return forward


def _shortest_entry(layer: Any) -> Any:
    is_usual = type(layer).__call__ is Module.__call__
    return layer.forward if is_usual and not has_own_hooks(layer) else layer


def _own_entry(layer: Any) -> Any:
    return layer


def _added_and_normed(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    kind, state = stock_class(type(norm)), norm.__dict__
    formula = rms_formula(kind) if MARK in state else None
    is_ours = formula and not formula.offset and kind.forward is formula.forward
    if formula and is_ours and not (has_own_hooks(norm) or has_global_hooks()):
        weight, eps = state["_parameters"].get("weight"), state.get(formula.eps_name)
        both = call_if("add_rms_norm", _fits_sum, None, x, residual, weight, eps)
        if both is not None:
            return both  # type: ignore[no-any-return]
    total = residual + x
    return norm(total), total


def _fits_sum(_: None, x: Any, residual: Any, weight: Any, eps: Any) -> bool:
    if not (fits_rms_rows(None, x, weight, eps) and fits_rms_rows(None, residual, weight, eps)):
        return False
    return bool(x.shape == residual.shape)
