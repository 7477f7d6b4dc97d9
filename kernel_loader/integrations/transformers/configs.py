"""Keeping a patched model's choice of attention and experts out of a config that others share.

transformers stores both names in the config, and its layers read them there. A copy of the config
would miss what the user later writes to the original. So the model gets a view: an object with the
very same `__dict__`, and slots of its own for the two names.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig

from kernel_loader._stored import stored

NAME = "kernel_loader"  # transformers gives names with "flash", "sdpa" or "/" other meanings
ATTENTION, EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_OWNER = "_kernel_loader_own_configs"  # on a module that got views as a whole; pickles hold it

Choices = dict[str, Any]


def require_field(field: str) -> None:
    if field not in vars(PreTrainedConfig()):
        raise ImportError(f"a config has no {field}")


def with_parts(config: Any) -> Iterator[Any]:
    yield config
    for part in _parts(config).values():
        yield from with_parts(part)


def own_configs(model: Module) -> None:
    """After this, setting either name changes no other model."""
    if _OWNER not in vars(model):
        _give_views(model, _choices)
        for module in model.modules():  # a part cannot go back alone: it is handed our masks
            vars(module).pop(_OWNER, None)
        vars(model)[_OWNER] = True


def withdraw_choice(model: Module, field: str) -> None:
    """Takes our name out of one field. With no choice of its own left, it gets its configs back."""

    def without_ours(config: Any) -> Choices:
        choices = _choices(config)
        if choices.get(field) == NAME:
            choices[field] = getattr(_shared(config), field)
        return choices

    for owner in [module for module in model.modules() if _OWNER in vars(module)]:
        configs = (each for _, _, held in _held(owner) for each in with_parts(held))
        if any(without_ours(config) != _choices(_shared(config)) for config in configs):
            _give_views(owner, without_ours)  # new ones: a model may have been built on the old
            continue
        for state, name, config in _held(owner):
            state[name] = _shared(config)
        del vars(owner)[_OWNER]


@stored
def config_view(shared: Any, choices: Choices, parts: dict[str, Any]) -> Any:
    stock: Any = type(shared)
    view = object.__new__(_view_class(stock, tuple(parts)))
    state = {"__dict__": vars(shared), "_shared_config": shared, "_part_views": parts, **choices}
    for name, value in state.items():
        object.__setattr__(view, name, value)
    return view


def _give_views(model: Module, choices_of: Callable[[Any], Choices]) -> None:
    views: dict[int, Any] = {}

    def view_of(config: Any) -> Any:
        shared = _shared(config)
        if id(shared) not in views:
            parts = {name: view_of(part) for name, part in _parts(config).items()}
            views[id(shared)] = config_view(shared, choices_of(config), parts)
        return views[id(shared)]

    for state, name, config in _held(model):
        state[name] = view_of(config)


def _held(model: Module) -> list[tuple[dict[str, Any], str, Any]]:
    states = map(vars, model.modules())
    return [
        (s, name, x) for s in states for name, x in s.items() if isinstance(x, PreTrainedConfig)
    ]


def _parts(config: Any) -> dict[str, Any]:
    names = (name for name, part in vars(config).items() if isinstance(part, PreTrainedConfig))
    return {name: getattr(config, name) for name in names}


def _shared(config: Any) -> Any:
    return getattr(config, "_shared_config", config)


def _choices(config: Any) -> Choices:
    return {
        field: getattr(config, field) for field in (ATTENTION, EXPERTS) if field in vars(config)
    }


class _EqualsItsBase(type):
    """transformers looks a config's class up in dictionaries."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or bool(cls.__base__ == other)

    def __hash__(cls) -> int:
        return hash(cls.__base__)


@functools.cache
def _view_class(stock: Any, parts: tuple[str, ...]) -> Any:
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(
        {name: _part_property(name) for name in parts},
        __slots__=("_shared_config", "_part_views", ATTENTION, EXPERTS),
        __new__=lambda _, *args, **keywords: stock(*args, **keywords),
        __init__=stock.__init__,
        __eq__=lambda view, other: _shared(view) == _shared(other),
        __hash__=stock.__hash__,
        __copy__=_plain_copy,
        output_attentions=property(lambda v: _shared(v).output_attentions, _ask_for_weights),
        __reduce_ex__=lambda v, _: (config_view, (_shared(v), _choices(v), v._part_views)),
    )
    metaclass = type("Metaclass", (_EqualsItsBase, type(stock)), {})
    return metaclass(stock.__name__, (stock,), members)


def _part_property(name: str) -> property:
    def get(view: Any) -> Any:
        part, own = getattr(view._shared_config, name), view._part_views[name]
        return own if getattr(own, "_shared_config", None) is part else part

    def put(view: Any, part: Any) -> None:
        vars(view)[name], view._part_views[name] = _shared(part), part

    return property(get, put, lambda view: delattr(_shared(view), name))


def _ask_for_weights(view: Any, is_wanted: bool) -> None:
    """transformers allows that only under "eager", so a model that came from there goes back."""
    _shared(view).output_attentions = is_wanted
    if is_wanted:
        view._attn_implementation = "eager"


def _plain_copy(view: Any) -> Any:
    plain = copy.copy(_shared(view))
    vars(plain).update(_choices(view), **_parts(view))
    return plain
