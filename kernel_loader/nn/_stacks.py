"""The matrices of a layer's experts, as a child of that layer which can be quantized."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from kernel_loader._stored import stored
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._read_only import ReadOnly, refuse_write


@stored
class Stack(Module):
    """Stands for its holder's parameter until that is in blocks."""

    def __init__(self, holder: Module, parameter: str, is_transposed: bool, kind: type) -> None:
        """The parameter is (experts, outputs, inputs), unless it is transposed.

        `kind` is the subclass of `StackHolder` that the holder will become.
        """
        super().__init__()
        weight: Any = holder._parameters[parameter]
        self.weight: Any = weight
        self.parameter, self.is_transposed = parameter, is_transposed
        self.experts, outputs, self.in_features = self._turned(weight).shape
        self.out_features = self.experts * outputs
        self._kind, self._holder = kind, weakref.ref(holder)  # so a dropped model is freed at once
        self.train(holder.training)

    @property
    def holder(self) -> Any:
        return self._holder()

    def take_place(self) -> None:
        """Of the parameter, in the holder."""
        holder = self.holder
        if not isinstance(holder, StackHolder):
            stock: Any = type(holder)
            holder.__class__ = _holder_class(self._kind, stock)
        holder._parameters.pop(self.parameter, None)
        holder._modules[child_name(self.parameter)] = self

    def matrix(self) -> Tensor:
        """All the experts' rows in turn."""
        return self._turned(self.weight).flatten(0, 1)

    def _turned(self, stack: Tensor) -> Tensor:
        return stack.mT if self.is_transposed else stack


@stored
class QuantizedStack(BlockLayer, Stack):
    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features // self.experts}"
        return f"experts={self.experts}, {sizes}, format={self.format}"

    def _sizes(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def operand(self) -> Any:
        """Its blocks, or the floats that `functional_call` gives, as the holder would have them."""
        given = self._substitute()
        return self._blocks() if given is None else self._stacked(given)

    def _stacked(self, matrix: Tensor) -> Tensor:
        return self._turned(matrix.unflatten(0, (self.experts, -1)))

    def _values(self) -> Tensor:
        return self._stacked(self._blocks().dequantize().to(self._dtype))

    def _was_float_like(self, matrix: object) -> bool:
        return False

    def _to_floats(self, requires_grad: bool) -> Parameter:
        """Gives the holder its parameter back."""
        frozen: Any = self._parameters["weight"]
        if (holder := self.holder) is None:
            refuse_write()
        with torch.inference_mode(False):
            weight: Parameter = frozen.become(self._values().contiguous(), requires_grad)
        # New dictionaries, since a loop over the model's parameters may be under way.
        holder._modules = {n: child for n, child in holder._modules.items() if child is not self}
        holder._parameters = {**holder._parameters, self.parameter: weight}
        if not holder._stacks():
            holder.__class__ = holder._float_class
        return weight

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_holder"}


class StackHolder(Module):
    """A layer with stacks in place of some parameters. A subclass gives it its `forward`."""

    _float_class: Any

    def _stacks(self) -> dict[str, Any]:
        """By the parameters that they stand for."""
        return {each.parameter: each for each in self._modules.values() if isinstance(each, Stack)}

    def _formats(self) -> str:
        return " and ".join(dict.fromkeys(stack.format for stack in self._stacks().values()))

    def __getattr__(self, name: str) -> Any:
        """Code that reads such a parameter gets its values."""
        stack = vars(self).get("_modules", {}).get(child_name(name))
        if not isinstance(stack, Stack):
            return super().__getattr__(name)
        if isinstance(stack, QuantizedStack):
            return stack._values().as_subclass(ReadOnly)
        sizes = stack.experts, stack.out_features // stack.experts, stack.in_features
        return stack._turned(torch.empty(sizes, device="meta"))  # while it is being loaded

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._stacks():
            refuse_write()
        super().__setattr__(name, value)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """peft looks for the parameters to adapt among a layer's own."""
        own = [*super().named_parameters(prefix, recurse, remove_duplicate)]
        if not recurse and "_old_forward" not in vars(self):  # accelerate would try to move them
            for name, stack in self._stacks().items():
                own.append((f"{prefix}.{name}".lstrip("."), stack._parameters["weight"]))
        return iter(own)

    def _to_floats(self, requires_grad: bool) -> None:
        for stack in self._stacks().values():
            stack._to_floats(requires_grad)

    def _note_adapter(self, adapter: Module) -> None:
        """An adapter on a parameter adds to its floats at each call."""
        self._to_floats(requires_grad=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """As other layers do, it takes over a stored weight of floats."""
        load = super()._load_from_state_dict
        for name, stack in self._stacks().items():
            if f"{prefix}{name}" in state_dict and isinstance(stack, QuantizedStack):
                stack._to_floats(requires_grad=False)
        load(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_stack_holder, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for stack in self._stacks().values():
            vars(stack).setdefault("_holder", weakref.ref(self))  # a shallow copy shares them


def child_name(parameter: str) -> str:
    """It must not end as the name of a linear layer may, by which adapters find those."""
    return f"{parameter.removesuffix('proj')}blocks"


@stored
def new_stack_holder(kind: type, stock: type) -> Any:
    return object.__new__(_holder_class(kind, stock))


@functools.cache
def _holder_class(kind: type, stock: type) -> Any:
    return type(stock.__name__, (kind, stock), {"_float_class": stock, "__module__": __name__})
