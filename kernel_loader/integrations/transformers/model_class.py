"""A subclass that stands in for a model's class, where we have to see each call as it comes in.

A hook would not do, since peft calls `forward` past it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module
from transformers.modeling_utils import ModuleUtilsMixin

from kernel_loader._patching.routing import names_holding, rebind
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.attention.code import drops_keywords
from kernel_loader.integrations.transformers.attention.keywords import KEYWORDS, handing_down
from kernel_loader.integrations.transformers.configs import ATTENTION, NAME, with_parts
from kernel_loader.integrations.transformers.replaying import replayed

# On each model that is to be fused: why its last training call was not, or "". Pickles hold it.
FUSED_LOSS = "_kernel_loader_fused_loss"
SKIPS_PADDING = "_kernel_loader_skips_padding"  # on each model that may; pickles hold it
_REASONS = {FUSED_LOSS, REPLAY, SKIPS_PADDING}  # to keep the subclass


def stock_class(model: Module) -> Any:
    return getattr(type(model), "_stock_model_class", type(model))


def wrap_class(model: Module) -> bool:
    """Returns whether calls reach our `forward`."""
    if not hasattr(type(model), "_stock_model_class"):
        _swap_class(model, _wrapped_class(stock_class(model)))
    return "forward" not in vars(model) or bool(names_holding(model, type(model).forward))


def unwrap_class_if_idle(model: Any) -> None:
    stock = vars(type(model)).get("_stock_model_class")
    if stock and _REASONS.isdisjoint(vars(model)) and not needs_to_hand_down(model):
        _swap_class(model, stock)


def needs_to_hand_down(model: Module) -> bool:
    configs = (vars(module).get("config") for module in model.modules())
    is_ours = any(getattr(config, ATTENTION, None) == NAME for config in configs)
    return is_ours and drops_keywords(stock_class(model))


@stored
def new_wrapped_model(stock: Any) -> Module:
    model: Module = object.__new__(_wrapped_class(stock))
    return model


def _swap_class(model: Module, new: Any) -> None:
    rebind(model, type(model).forward, new.forward)
    model.__class__ = new


@functools.cache
def _wrapped_class(stock: Any) -> Any:
    """It keeps the name and module, by which transformers looks a model's class up."""
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    forward = _skipping_padding(stock, _forward(stock))
    members.update(forward=forward, _stock_model_class=stock, __reduce_ex__=_reduce)
    if inspect.getattr_static(stock, "device", None) is vars(ModuleUtilsMixin).get("device", ()):
        members["device"] = property(_device)
    generate = inspect.unwrap(getattr(stock, "generate", object))
    if "_attn_implementation" in getattr(getattr(generate, "__code__", None), "co_names", ()):
        members["generate"] = _generate(stock)
    return type(stock)(stock.__name__, (stock,), members)


def _device(model: Any) -> Any:
    """That of its first parameter. `generate` asks twice for each token, at 20 calls each."""
    waiting = [] if is_compiling() else [model]
    while waiting:
        if (module := waiting.pop()) is not None:
            for parameter in module._parameters.values():
                if parameter is not None:
                    return parameter.device
            waiting += reversed(module._modules.values())
    return next(parameter.device for parameter in model.parameters())


def _forward(stock: Any) -> Callable[..., Any]:
    signature = inspect.signature(stock.forward)
    by_place = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_place, hands_down = by_place[1:], drops_keywords(stock)

    def run(self: Any, labels: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if labels is None or FUSED_LOSS not in self.__dict__:
            return stock.forward(self, *args, **keywords)
        from kernel_loader.integrations.transformers.loss.fuse import forward_with_labels

        return forward_with_labels(self, stock, args, keywords)

    @functools.wraps(stock.forward)
    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_compiling() or (replay := self.__dict__.get(REPLAY)) is None:
            return eagerly(self, *args, **keywords)
        return replayed(replay, self, eagerly, args, keywords)

    def eagerly(self: Any, /, *args: Any, **keywords: Any) -> Any:
        given = {**dict(zip(by_place, args, strict=False)), **keywords}
        asked = {name: given[name] for name in KEYWORDS if given.get(name) is not None}
        if asked.get("output_attentions") is False:
            del asked["output_attentions"]
        if not (hands_down and asked):
            return run(self, given.get("labels"), args, keywords)
        with handing_down(asked):
            return run(self, given.get("labels"), args, keywords)

    del forward.__wrapped__  # or accelerate would strip ours along with its own wrapper
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _skipping_padding(stock: Any, ordinary: Callable[..., Any]) -> Callable[..., Any]:
    """It decides first, so that no recording of the ordinary pass depends on who calls."""
    by_place = [*inspect.signature(stock.forward).parameters][1:]

    @functools.wraps(ordinary)
    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if SKIPS_PADDING in self.__dict__ and not is_compiling():
            from kernel_loader.integrations.transformers.padding.packing import without_padding

            given = {**dict(zip(by_place, args, strict=False)), **keywords}
            if (packed := without_padding(self, given)) is not None:
                return stock.forward(packed, *args, **keywords)
        return ordinary(self, *args, **keywords)

    del forward.__wrapped__
    return forward


def _generate(stock: Any) -> Callable[..., Any]:
    """Whisper's switches to eager attention for its timestamps, and never switches back."""

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **keywords: Any) -> Any:
        ours = [each for each in with_parts(self.config) if getattr(each, ATTENTION) == NAME]
        try:
            return stock.generate(self, *args, **keywords)
        finally:
            for config in ours:
                setattr(config, ATTENTION, NAME)

    return generate


def _reduce(model: Any, protocol: int) -> Any:
    stock = stock_class(model)
    if "_stock_model_class" not in vars(type(model)):  # a wrapper's subclass, which must be kept
        return stock.__reduce_ex__(model, protocol)
    return new_wrapped_model, (stock,), model.__getstate__()
