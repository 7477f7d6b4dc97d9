"""The families' own norms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from kernel_loader._dispatch.ops import call_if, kernel
from kernel_loader._patching.formulas import GatedNormFormula, RmsFormula
from kernel_loader.nn._fit import (
    NARROW_DTYPES,
    is_plain,
    is_plain_beside,
    is_usual_eps,
    layer_check,
)
from kernel_loader.nn._torch_serves import torch_serves

Forward = Callable[..., Any]


def rms_norm(stock: type[Module], formula: RmsFormula) -> Forward:
    eps_name, offset, switch, _ = formula

    def forward(self: Any, x: Tensor) -> Any:
        if is_parametrized(self) or _is_left_to_the_compiler(x):
            return stock.forward(self, x)
        if switch and not getattr(self, switch):
            eps = getattr(self, eps_name)
            out = call_if("rms_norm", _fits_unscaled, None, x, None, eps)
            return stock.forward(self, x) if out is None else out
        weight, eps = self._parameters.get("weight"), getattr(self, eps_name)
        weight = self.weight if weight is None else weight
        out = None if offset else call_if("rms_norm", fits_rms_rows, None, x, weight, eps)
        if out is not None:
            return out
        if not _fits_rms_norm(x, weight, eps):
            return stock.forward(self, x)
        if offset:
            weight = weight.float() + offset
        # The stock result lies in memory as x does, and callers may `view` it.
        if is_in_row_order(x):
            return kernel("rms_norm")(x, weight, eps)
        if x.dim() > 2 and is_in_row_order(by_token := x.transpose(-3, -2)):
            return kernel("rms_norm")(by_token, weight, eps).transpose(-3, -2)
        return stock.forward(self, x)

    return forward


@layer_check
def _fits_rms_norm(x: Any, weight: Any, eps: Any) -> bool:
    if not (is_plain(x) and is_plain_beside(weight, x) and is_usual_eps(eps)):
        return False
    shape, dtype = x.shape, x.dtype
    # Families disagree on the result's dtype when the two differ.
    alike = dtype in NARROW_DTYPES and weight.dtype is dtype
    return bool(alike and shape and weight.shape == (shape[-1],))


def fits_rms_rows(_: None, x: Any, weight: Any, eps: Any) -> bool:
    return _fits_rms_norm(x, weight, eps) and is_in_row_order(x)


@layer_check
def _fits_unscaled(_: None, x: Any, weight: None, eps: Any) -> bool:
    fits = is_plain(x) and x.dtype in NARROW_DTYPES and x.dim() > 0 and is_usual_eps(eps)
    return fits and is_in_row_order(x)


def layer_norm(stock: type[Module], eps_name: str) -> Forward:
    """With a weight and no bias, as Cohere's."""

    def forward(self: Any, x: Tensor) -> Any:
        weight, eps = self._parameters.get("weight"), getattr(self, eps_name)
        out = call_if("layer_norm", _fits_unbiased, None, x, weight, None, eps)
        return stock.forward(self, x) if out is None else out

    return forward


def _fits_unbiased(_: None, x: Any, weight: Any, bias: None, eps: Any) -> bool:
    return fits_rms_rows(None, x, weight, eps)


def gated_norm(stock: type[Module], formula: GatedNormFormula) -> Forward:
    """An RMS norm, with a SiLU gate before it or after it."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        state, weight = vars(self), self._parameters.get("weight")
        eps = state.get("variance_epsilon")
        if len(args) != 2 or keywords or not _fits_gated(*args, weight, eps):
            return stock.forward(self, *args, **keywords)
        (x, gate), width = args, weight.shape[0]
        if state.get("activation", "silu") != "silu" or state.get("group_size", width) != width:
            return stock.forward(self, x, gate)
        if _is_left_to_the_compiler(x):
            return stock.forward(self, x, gate)
        if formula.gates_first:
            return kernel("rms_norm")(kernel("silu_and_mul")(gate, x), weight, eps)
        return kernel("silu_and_mul")(gate, kernel("rms_norm")(x, weight, eps))

    return forward


def _fits_gated(x: Any, gate: Any, weight: Any, eps: Any) -> bool:
    return all(fits_rms_rows(None, t, weight, eps) for t in (x, gate)) and x.shape == gate.shape


def _is_left_to_the_compiler(x: Any) -> bool:
    """Without one, even the reference is faster than a family's own code."""
    return is_dynamo_compiling() and torch_serves("rms_norm", x)


def is_parametrized(module: Module) -> bool:
    """Then each read of the weight computes it, and a second read may give another."""
    return "parametrizations" in module._modules


def is_in_row_order(x: Tensor) -> bool:
    """Contiguous, or a slice of what is."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all(strides[i] >= strides[i + 1] > 0 for i in range(len(strides) - 1))
