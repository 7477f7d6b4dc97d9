"""An op's launches as torch operators, through which tracers and transforms see them.

There is one operator for each launch. Its last argument names the backend, so that a saved
program can load it in another process.
"""

import inspect
import itertools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.parameters import Parameter
from kernel_loader.extensions.runtime.launch import Launch
from kernel_loader.extensions.runtime.recipe import Recipe

if TYPE_CHECKING:
    from kernel_loader.extensions.runtime.launcher import Launcher

Function = Callable[..., Any]

# torch looks up the module that registers an op; unless told, inspect searches every loaded one.
getattr(inspect, "modulesbyfile", {})[__file__] = __name__

_LIBRARY = torch.library.Library("kernel_loader", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    list: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}
_defined: dict[Recipe, "Operators"] = {}
_locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held lock


class Operator(NamedTuple):
    plain: Function
    transformable: Function | None  # torch.func needs an autograd.Function, not a formula
    run: Function  # past the dispatcher


class Operators:
    def __init__(self, recipe: Recipe) -> None:
        self.launchers: dict[str, Launcher] = {}  # by the backend's name
        self.load_backend: Callable[[str], object] | None = None
        self._recipe = recipe
        # An op may be declared again, as in a notebook, but torch cannot replace an operator.
        names = (f"{recipe.op}_{n}" if n > 1 else recipe.op for n in itertools.count(1))
        name = next(name for name in names if not hasattr(torch.ops.kernel_loader, name))
        self.forward = self._define(name, recipe.forward, self._save, self._gradients)
        self.backward = None
        if recipe.backward:
            halves = (self._save_nothing, self._no_second_derivative)
            self.backward = self._define(f"{name}_backward", recipe.backward, *halves)

    def _launcher(self, backend: str) -> "Launcher":
        if backend not in self.launchers and self.load_backend:
            self.load_backend(backend)
        if backend not in self.launchers:
            raise RuntimeError(
                f"this program runs on {backend}, which is not loaded; "
                "call kernel_loader.register_operators() first"
            )
        return self.launchers[backend]

    def _define(self, name: str, launch: Launch, save: Function, backward: Function) -> Operator:
        aliases = {written: f"(w{i}!)" for i, written in enumerate(launch.writes)}
        inputs = [f"{_schema_type(p, aliases.get(p.name, ''))} {p.name}" for p in launch.inputs]
        outputs = ", ".join(["Tensor"] * len(launch.outputs))
        schema = f"{name}({', '.join([*inputs, 'str kl_backend'])}) -> ({outputs})"

        def run(*args: Any) -> Any:
            inputs = args[:-1]
            return _as_returned(self._launcher(args[-1]).run_traced(launch, inputs), inputs)

        def fake(*args: Any) -> Any:
            # torch sends a mix of CPU and meta tensors here, which would return unwritten memory.
            if len(devices := {str(tensor.device) for tensor in tensors_in(args)}) > 1:
                raise ValueError(f"tensors are on different devices: {', '.join(sorted(devices))}")
            return _as_returned(launch.allocated(args[:-1]), args)

        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        operator = getattr(torch.ops.kernel_loader, name).default
        torch.library.register_fake(operator, fake, lib=_LIBRARY)
        if launch.writes:
            return Operator(operator, None, run)
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

        def save_for_transforms(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, inputs, output)
            ctx.set_materialize_grads(True)  # torch 2.6 cannot vmap over a gradient of None

        members = {
            "generate_vmap_rule": True,
            "forward": staticmethod(lambda *args: operator(*args)),
            "setup_context": staticmethod(save_for_transforms),
            "backward": staticmethod(backward),
        }
        function: Any = type(name, (torch.autograd.Function,), members)
        return Operator(operator, function.apply, run)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.backend = inputs[-1]
        if gradient := self._launcher(ctx.backend).gradient:
            gradient.save(ctx, *inputs[:-1], *(output if isinstance(output, tuple) else (output,)))

    def _gradients(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient := self._launcher(ctx.backend).gradient:
            return *gradient.backward(ctx, grads), None
        raise RuntimeError(f"{ctx.backend} cannot be differentiated: it is for inference")

    def _save_nothing(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    def _no_second_derivative(self, ctx: Any, *grads: Tensor | None) -> None:
        op = self._recipe.op
        raise RuntimeError(
            f"this backend of {op} has no second derivative; load {op}_reference, which has one"
        )


def operators_of(recipe: Recipe) -> Operators:
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if recipe not in _defined:
            _defined[recipe] = Operators(recipe)
        return _defined[recipe]


def native_launch(operator: Any, backend: str) -> Function | None:
    """What the operator runs, if that only arranges tensors and calls native kernels on them."""
    operators = next((each for each in _defined.values() if each.forward.plain is operator), None)
    if operators is None or backend not in operators.launchers:
        return None
    launches = operators.launchers[backend].launches
    is_native = hasattr(launches.forward, "fields") or hasattr(launches, "_only_arranges")
    return operators.forward.run if is_native else None


def _schema_type(parameter: Parameter, alias: str) -> str:
    """A list is never None in a schema, since torch cannot write to an optional one."""
    suffix = "[]" if parameter.kind is list else "?" * parameter.optional
    return f"{_SCHEMA_TYPES[parameter.kind]}{alias}{suffix}"


def _as_returned(outputs: tuple[Tensor | None, ...], inputs: tuple[Any, ...]) -> Any:
    """An operator cannot return None, so an output that is not wanted has no elements."""
    if any(out is None for out in outputs):
        first = tensors_in(inputs)[0]
        outputs = tuple(first.new_empty(0) if out is None else out for out in outputs)
    return outputs[0] if len(outputs) == 1 else outputs or None
