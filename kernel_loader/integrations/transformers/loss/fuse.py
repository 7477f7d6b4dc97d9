"""`fused_loss=True`: a training call takes its loss without ever holding the logits.

The model's own `forward` runs, but its head returns a stand-in, so nothing is guessed from the
config.
"""

import sys
from collections import OrderedDict
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from kernel_loader._dispatch.warn import warn_once
from kernel_loader._patching.libraries import outermost
from kernel_loader.extensions.core.modes import is_traced, watcher
from kernel_loader.extensions.core.torch_private import constant_result, functorch_active
from kernel_loader.integrations.transformers.loss.head import (
    UnfusableError,
    deferring,
    is_code_of,
    output_layers,
)
from kernel_loader.integrations.transformers.loss.logits import Deferral, LazyLogits
from kernel_loader.integrations.transformers.model_class import FUSED_LOSS, stock_class, wrap_class
from kernel_loader.integrations.transformers.probing import require

require("transformers:PreTrainedModel.loss_function")


def fuse_loss(model: Module) -> None:
    for module in list(outermost(model, PreTrainedModel)) or [model]:
        if FUSED_LOSS in vars(module):
            continue
        obstacle = ""
        if not isinstance(module, PreTrainedModel):
            obstacle = "it is not a transformers model"
        elif not wrap_class(module):
            obstacle = "its `forward` was replaced before `patch`"
        vars(module)[FUSED_LOSS] = obstacle
        if obstacle:
            _warn(type(module).__name__, obstacle)


def loss_status(model: Module) -> str | None:
    asked = [module for module in model.modules() if FUSED_LOSS in vars(module)]
    for module in asked:
        obstacle = vars(module)[FUSED_LOSS]
        if isinstance(module, PreTrainedModel):
            try:
                _layers_to_defer(module)
            except UnfusableError as error:
                obstacle = str(error)
        if obstacle:
            return f"not fused: {obstacle}"
    return "fused with the head" if asked else None


def forward_with_labels(model: Any, stock: Any, args: Any, keywords: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return stock.forward(model, *args, **keywords)
    if is_compiling() or is_traced() or functorch_active() or watcher():
        obstacle = "the call is compiled, traced or transformed"
    elif _is_called_by_trl():
        obstacle = vars(model)[FUSED_LOSS] = "trl's trainer reads the logits"
    else:
        return _train(model, stock, args, keywords)
    _warn(stock.__name__, obstacle)
    return stock.forward(model, *args, **keywords)


def _is_called_by_trl() -> bool:
    """Nothing in the call says that the logits will be read, or that they will not."""
    frame: FrameType | None = sys._getframe(1) if "trl" in sys.modules else None
    while frame is not None:
        if (
            frame.f_globals.get("__name__", "").startswith("trl.")
            and "loss" in frame.f_code.co_name
        ):
            return True
        frame = frame.f_back
    return False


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
    vars(model)[FUSED_LOSS] = deferral.obstacle or ""
    if deferral.obstacle:
        _warn(stock.__name__, deferral.obstacle)
    return output


def _layers_to_defer(model: Any) -> list[Module]:
    """Only known code may meet a stand-in: an autograd function would take it for a constant."""
    if not is_code_of("transformers", stock_class(model).forward):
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
