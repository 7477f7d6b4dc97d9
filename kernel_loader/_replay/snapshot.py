"""All that a model's Python could have read of the model, and whether it is still the same."""

import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from kernel_loader._dispatch import ops
from kernel_loader._dispatch.guard import Guard
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._replay.arguments import CONSTANT_TYPES
from kernel_loader._replay.recorder import is_dense
from kernel_loader._replay.tape import NotReplayableError

REPLAY = "_kernel_loader_replay"  # the attribute of a model that replays; pickles hold it

_MOST_OBJECTS = 1 << 18
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
# A module's other tables matter only beside those, or for gradients, or for its state dict.
_OPENED_APART = {*vars(Module()), REPLAY}


class Snapshot:
    """It compares by identity, and does not keep the model itself alive."""

    def __init__(self, model: Module) -> None:
        self.tensors: list[Tensor] = []  # the model's own
        self.callables: list[Any] = []  # that it holds, other than its layers
        self._watched: list[Any] = [*ops.state()]  # each shows what it holds now
        self._objects: list[Any] = []  # whose class may be swapped
        self._gather(model)
        kinds = {type(model), *map(type, self._objects)}
        self.classes = [*{base: None for kind in kinds for base in kind.__mro__[:-1]}]
        self.scopes = [*{id(scope): scope for scope in _scopes(self.classes)}.values()]
        self._watched += [each.values() for each in (*self.scopes, *map(vars, self.classes))]
        self._empty = [each for each in self._watched if not each]
        self._watched = [each for each in self._watched if each]
        self._lengths, self._values = self._present_lengths(model), [*self._present_values(model)]
        self._addresses = [*map(Tensor.data_ptr, self.tensors)]
        self._layouts: dict[bool, Any] = {}
        for inference in (False, True):
            with torch.inference_mode(inference), torch.no_grad():
                self._layouts[inference] = Guard(self.tensors).check
        if not all(self._layouts.values()):
            raise NotReplayableError("its tensors cannot be compared")

    def holds(self, model: Module) -> bool:
        if any(self._empty) or self._present_lengths(model) != self._lengths:
            return False
        try:
            if not all(map(operator.is_, self._present_values(model), self._values)):
                return False
        except RuntimeError:  # another thread is changing a dictionary
            return False
        if not self._layouts[torch.is_inference_mode_enabled()](*self.tensors):
            return False
        return [*map(Tensor.data_ptr, self.tensors)] == self._addresses

    def memory(self) -> list[Any]:
        """While this lives, no other thread can free the model's tensors."""
        return [*map(Tensor.untyped_storage, self.tensors)]

    def _present_lengths(self, model: Module) -> list[int]:
        return [len(vars(model)), *map(len, self._watched)]

    def _present_values(self, model: Module) -> Iterator[Any]:
        own = {**vars(model), REPLAY: type(model)}  # what replays it holds this snapshot
        return chain(own.values(), map(type, self._objects), chain.from_iterable(self._watched))

    def _gather(self, model: Module) -> None:
        seen, waiting = {id(model)}, [*self._within_module(model)]
        while waiting:
            value = waiting.pop()
            if type(value) in CONSTANT_TYPES or id(value) in seen:
                continue
            seen.add(id(value))
            if len(seen) > _MOST_OBJECTS:
                raise NotReplayableError("it holds too many objects to watch")
            if isinstance(value, Tensor):
                self.tensors += [value] * is_dense(value)
            elif isinstance(value, Module):
                self._objects.append(value)
                self._watched.append(vars(value).values())
                waiting += self._within_module(value)
            elif not isinstance(value, (type, ModuleType, Kernel)):
                waiting += self._within(value)

    def _within_module(self, module: Module) -> Iterator[Any]:
        state = vars(module)
        self._watched += [state[name].values() for name in _TABLES]
        self._watched += [state["_modules"].keys()] * isinstance(module, ModuleDict)
        yield from (value for name, value in state.items() if name not in _OPENED_APART)
        for name in _TABLES[:3]:
            yield from state[name].values()

    def _within(self, value: Any) -> Iterator[Any]:
        if hasattr(value, "__array_interface__") or isinstance(value, bytearray):
            raise NotReplayableError(f"it holds a {type(value).__name__}, whose changes go unseen")
        self.callables += [value] * callable(value)
        parts: list[Any] = []
        if isinstance(value, dict):
            parts += [dict.keys(value), dict.values(value)]
        elif isinstance(value, (list, set, deque, tuple, frozenset)):
            parts.append(value)
        if type(state := getattr(value, "__dict__", None)) is dict and not hasattr(
            value, "__code__"
        ):
            self._objects.append(value)
            parts += [state.keys(), state.values()]
        if hasattr(value, "__slots__") and (slots := _Slots(value)):
            parts.append(slots)
        self._watched += [part for part in parts if not isinstance(part, (tuple, frozenset))]
        return chain.from_iterable(parts)


class _Slots:
    """As the values of a `__dict__`, for an object that has none."""

    def __init__(self, owner: Any) -> None:
        members = (member for kind in type(owner).__mro__ for member in vars(kind).values())
        self._names = [m.__name__ for m in members if isinstance(m, MemberDescriptorType)]
        self._owner = owner

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return map(getattr, repeat(self._owner), self._names, repeat(None))


def _scopes(classes: Iterable[type]) -> Iterator[dict[str, Any]]:
    """The globals in which tools replace the functions that layers call."""
    yield vars(torch.nn.functional)
    yield vars(torch.backends.mha)  # its switch decides what padded positions hold
    for kind in classes:
        module = sys.modules.get(kind.__module__)
        is_layer = issubclass(kind, Module) and kind is not Module and "forward" in vars(kind)
        # A script's own globals change all the time.
        if is_layer and module and module.__name__ != "__main__":
            yield vars(module)
