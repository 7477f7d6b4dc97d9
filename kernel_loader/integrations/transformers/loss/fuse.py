"""`fused_loss=True`: a training call takes its loss without ever holding the logits.

The model's own `forward` runs, but its head returns a stand-in, so nothing is guessed from the
config. The model's class is swapped for a subclass, because peft calls `forward` past any hook.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from kernel_loader._dispatch.warn import warn_once
from kernel_loader._stored import stored
from kernel_loader.extensions.core.modes import is_traced, watcher
from kernel_loader.extensions.core.torch_private import constant_result, functorch_active
from kernel_loader.integrations.transformers.loss.head import (
    UnfusableError,
    deferring,
    is_code_of,
    output_layers,
)
from kernel_loader.integrations.transformers.loss.logits import Deferral, LazyLogits

# On each model that is to be fused: why its last training call was not, or "". Pickles hold it.
_MARK = "_kernel_loader_fused_loss"
_BOUND_FORWARDS = ("forward", "_old_forward")  # where accelerate and `kernels` keep the method


def fuse_loss(model: Module) -> None:
    for module in list(_outermost_models(model)) or [model]:
        stock: Any = type(module)
        obstacle = ""
        if not isinstance(module, PreTrainedModel):
            obstacle = "it is not a transformers model"
        elif not hasattr(stock, "_unfused_class"):
            is_reached = _swap_class(module, _fused_class(stock))
            obstacle = "" if is_reached else "its `forward` was replaced before `patch`"
        vars(module).setdefault(_MARK, obstacle)
        if obstacle:
            _warn(stock.__name__, obstacle)


def unfuse_loss(model: Module) -> None:
    for module in model.modules():
        vars(module).pop(
            _MARK, None
        )  # a wrapper that keeps our `forward` now reaches the stock one
        if stock := vars(type(module)).get("_unfused_class"):
            _swap_class(module, stock)


def loss_status(model: Module) -> str | None:
    asked = [module for module in model.modules() if _MARK in vars(module)]
    for module in asked:
        obstacle = vars(module)[_MARK]
        if isinstance(module, PreTrainedModel):
            try:
                _layers_to_defer(module)
            except UnfusableError as error:
                obstacle = str(error)
        if obstacle:
            return f"not fused: {obstacle}"
    return "fused with the head" if asked else None


@stored
def new_fused_model(stock: Any) -> Module:
    model: Module = object.__new__(_fused_class(stock))
    return model


def _outermost_models(module: Module) -> Iterator[Module]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _swap_class(model: Module, new: Any) -> bool:
    """Returns whether calls reach the new class's `forward`."""
    state, old = vars(model), MethodType(type(model).forward, model)
    model.__class__ = new
    bound = {
        name: MethodType(new.forward, model) for name in _BOUND_FORWARDS if state.get(name) == old
    }
    state.update(bound)
    return bool(bound) or "forward" not in state


@functools.cache
def _fused_class(stock: Any) -> Any:
    """It keeps the name and module, by which transformers looks a model's class up."""
    signature = inspect.signature(stock.forward)
    by_place = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    place = by_place.index("labels") - 1 if "labels" in by_place else None

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        labels = args[place] if place is not None and place < len(args) else keywords.get("labels")
        if labels is None or not torch.is_grad_enabled() or not hasattr(self, _MARK):
            return stock.forward(self, *args, **keywords)
        if is_compiling() or is_traced() or functorch_active() or watcher():
            _warn(stock.__name__, "the call is compiled, traced or transformed")
            return stock.forward(self, *args, **keywords)
        return _train(self, stock, args, keywords)

    del forward.__wrapped__  # or accelerate would strip ours along with its own wrapper
    forward.__signature__ = signature  # type: ignore[attr-defined]
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(forward=forward, _unfused_class=stock, __reduce_ex__=_reduce)
    return type(stock)(stock.__name__, (stock,), members)


def _reduce(model: Any, protocol: int) -> Any:
    if "_unfused_class" not in vars(type(model)):  # a wrapper's subclass, which must not be lost
        return model._unfused_class.__reduce_ex__(model, protocol)
    return new_fused_model, (model._unfused_class,), model.__getstate__()


def _train(model: Any, stock: Any, args: Any, keywords: dict[str, Any]) -> Any:
    try:
        layers = _layers_to_defer(model)
    except UnfusableError as error:
        _warn(stock.__name__, str(error))
        return stock.forward(model, *args, **keywords)
    with deferring(layers) as deferral:
        output = stock.forward(model, *args, **keywords)
    output = _without_stand_ins(output, deferral)
    if not deferral.is_fused and not getattr(output[0], "requires_grad", True):
        return output  # nothing is being trained
    if not (deferral.is_fused or deferral.obstacle):
        deferral.obstacle = "the model does not take its loss from its head"
    vars(model)[_MARK] = deferral.obstacle or ""
    if deferral.obstacle:
        _warn(stock.__name__, deferral.obstacle)
    return output


def _layers_to_defer(model: Any) -> list[Module]:
    """Only known code may meet a stand-in: an autograd function would take it for a constant."""
    if not is_code_of("transformers", getattr(model, "_unfused_class", type(model)).forward):
        raise UnfusableError("its `forward` is not one of transformers' own")
    layers = output_layers(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _has_custom_loss(module):
            raise UnfusableError("it has a custom `loss_function`")
    return layers


def _has_custom_loss(model: Any) -> bool:
    if type(model).loss_function is not PreTrainedModel.loss_function:
        return True
    function = getattr(model, "_loss_function", None) or LOSS_MAPPING.get(
        getattr(model, "loss_type", None)
    )
    packages = ("transformers", "kernel_loader")
    return function is not None and not any(is_code_of(name, function) for name in packages)


def _without_stand_ins(output: Any, deferral: Deferral) -> Any:
    if isinstance(output, LazyLogits):
        if not deferral.is_fused:
            deferral.give_up("the model takes no cross-entropy of its logits")
        return output.computed
    if type(output) in (tuple, list):
        return type(output)(_without_stand_ins(item, deferral) for item in output)
    if isinstance(output, ModelOutput):
        for name, value in list(output.items()):
            if (real := _without_stand_ins(value, deferral)) is not value:
                output[name] = real
                if real is None:  # a field that is None has no key
                    OrderedDict.__delitem__(output, name)
    return output


@constant_result  # torch.compile runs it instead of tracing it
def _warn(model_name: str, obstacle: str) -> None:
    message = f"the loss of {model_name} is not fused, so training holds its logits: {obstacle}"
    warn_once(("fused_loss", model_name, obstacle), message)
