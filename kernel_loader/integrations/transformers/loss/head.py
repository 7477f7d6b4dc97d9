"""Which heads can be fused, and making one return a stand-in for the length of a call."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as global_hooks

from kernel_loader import nn
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.loss.formula import Formula, Product
from kernel_loader.integrations.transformers.loss.logits import Deferral
from kernel_loader.integrations.transformers.loss.steps import Logits
from kernel_loader.integrations.transformers.model_class import stock_class
from kernel_loader.nn._fit import NARROW_DTYPES, fits_linear, is_plain

_LINEARS = (torch.nn.Linear, nn.Linear, nn.QuantizedLinear)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class UnfusableError(Exception):
    """Its message says why."""


def output_layers(model: Any) -> list[Module]:
    """The linear layers that give logits: the head, or those that peft has put in its place."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        head = None
    path = next((name for name, module in model.named_modules() if module is head), "")
    if not path:
        raise UnfusableError("the model has no language-model head")
    if any(getattr(global_hooks, f"_global{name}") for name in _HOOKS):
        raise UnfusableError("a global hook watches the head")
    holder = model
    for name in path.split(".")[:-1]:  # the logits pass through these too
        holder = holder.get_submodule(name)
        _refuse_if_watched(holder)
        if not is_code_of("transformers", stock_class(holder).forward):
            raise UnfusableError(f"the head is inside a {type(holder).__name__}")
    layers = list(_linears_in(head))
    classes = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == classes]


def is_code_of(package: str, function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    name = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", "")
    return bool(name.startswith(f"{package}."))


def _linears_in(head: Module) -> Iterator[Any]:
    _refuse_if_unknown(head)
    for module in head.modules():
        _refuse_if_watched(module)
        if _kind(module) in _LINEARS:
            yield module
        if (base := module._modules.get("base_layer")) is not None:
            _refuse_if_unknown(base)


def _refuse_if_unknown(head: Module) -> None:
    if _kind(head) not in _LINEARS and not type(head).__module__.startswith("peft."):
        raise UnfusableError(f"the head is a {type(head).__name__}")


def _kind(module: Module) -> type:
    """Its class before `patch`."""
    kind = type(module)
    stock: type = vars(kind).get("_stock_class", kind)
    return stock


def _refuse_if_watched(module: Module) -> None:
    if any(getattr(module, name) for name in _HOOKS):
        raise UnfusableError("the head has a hook")
    forward = vars(module).get("forward")
    is_own = getattr(forward, "__func__", None) is type(module).forward
    if forward is not None and not is_own and not isinstance(forward, _DeferringForward):
        raise UnfusableError("the head's `forward` is replaced, as by a device map")


@contextlib.contextmanager
def deferring(layers: list[Module]) -> Iterator[Deferral]:
    """Nothing stays on the layers, so adapters can come and go between calls."""
    deferral = Deferral()
    with contextlib.ExitStack() as undo:
        for layer in layers:
            state, forward = vars(layer), _DeferringForward(layer, deferral)
            before = state.setdefault("forward", forward)
            if before is forward:
                undo.callback(state.pop, "forward", None)
            elif not isinstance(before, _DeferringForward):  # else another thread has this layer
                state["forward"] = forward
                undo.callback(state.update, forward=before)
        yield deferral


class _DeferringForward:
    def __init__(self, layer: Any, deferral: Deferral) -> None:
        self._layer, self._deferral, self._thread = layer, deferral, threading.get_ident()

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        layer, deferral = self._layer, self._deferral

        def compute() -> Any:
            return type(layer).forward(layer, *args, **keywords)

        if threading.get_ident() != self._thread or deferral.is_over:
            return compute()
        product = _product(layer, args[0]) if len(args) == 1 and not keywords else None
        if product is None:
            deferral.obstacle = "the head's weight or input is not a plain tensor that fits"
        if product is None or not torch.is_grad_enabled():
            return compute()
        return deferral.stand_in(Logits(Formula((product,)), product.dtype), compute)


def _product(layer: Any, x: Any) -> Product | None:
    weight, bias = layer.weight, layer.bias
    if not is_plain(x):
        return None
    if isinstance(weight, QuantizedWeight):
        weight = weight._bare()  # a layer's is a tensor too, which would be unpacked
        fits = x.dtype in NARROW_DTYPES and x.shape[-1:] == (layer.in_features,)
    else:
        fits = fits_linear(x, weight, bias)
    lowered_to = None if x.dtype is torch.float64 else autocast_dtype(x.device.type)
    return Product(x, weight, bias, lowered_to or x.dtype) if fits else None
