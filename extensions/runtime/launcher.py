"""One backend's launches, made into its op: a callable that is differentiable and traceable."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.generated import define
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.parameters import picked
from kernel_loader.extensions.core.refusal import NoKernelError, Refusal
from kernel_loader.extensions.core.torch_private import (
    functorch_active,
    is_functionalizing,
    jit_tracing,
)
from kernel_loader.extensions.runtime.gradient import Gradient
from kernel_loader.extensions.runtime.kept import keeping
from kernel_loader.extensions.runtime.launch import Launch, native_value
from kernel_loader.extensions.runtime.operators import Operator, operators_of
from kernel_loader.extensions.runtime.recipe import Recipe, recipe_of

Function = Callable[..., Any]

_PASSING_ON: set[Function] = set()


class Kernels(NamedTuple):
    """What an op's steps and gradient launch with. Each returns the tuple of its outputs."""

    forward: Function
    backward: Function | None = None


class BareCall(NamedTuple):
    """A call of an op, as one call of a native kernel."""

    kernel: Function
    inputs: dict[str, Any]  # by field
    outputs: dict[str, Tensor | None]  # unwritten
    returned: str | tuple[str, ...]  # the names of the outputs that the op returns


class Launcher:
    def __init__(self, contract: Contract, extension: _Extension, launches: Any) -> None:
        self._recipe = recipe = recipe_of(contract)
        self._extension, self.launches = extension, launches
        self._is_bare = _is_bare(recipe, extension, launches)
        operators = operators_of(recipe)
        backward_kernel = getattr(launches, "backward", None) if recipe.backward else None
        self._direct = {"forward": self._bound(recipe.forward, launches.forward)}
        if missing := {*recipe.forward.outputs} - {*recipe.forward.fills(launches.forward)}:
            raise TypeError(f"forward of {extension.name} does not take {', '.join(missing)}")

        forward, backward = self._anywhere(recipe.forward, operators.forward), None
        if recipe.backward and operators.backward and backward_kernel:
            self._direct["backward"] = self._bound(recipe.backward, backward_kernel)
            backward = self._anywhere(recipe.backward, operators.backward)
        self.kernels = kernels = Kernels(forward, backward)
        self.gradient: Gradient | None = None
        if recipe.differentiable and (backward or not recipe.backward):
            self.gradient = Gradient(recipe, backward_kernel, kernels)
        self._recording = self._with_autograd()
        self.function = self._as_op(kernels)
        operators.launchers[extension.name] = self

    def refusals(self, call: Call) -> Iterator[Refusal]:
        if "backward" in call.features and self.gradient is None:
            written = ", ".join(self._recipe.forward.writes)
            why = f": `writes` names {written}, which rules out a gradient" if written else ""
            yield Refusal(f"does not support backward{why}")
        for feature in ("forward_ad", "subclass", "dtensor"):
            if feature in call.features:
                yield Refusal(f"does not support {feature}")

    def planned(self, backward: bool) -> tuple[Function, dict[str, Any], Sequence[str], str]:
        """The shortest way for calls that no tool observes.

        A function, its constant keywords, the op's arguments that it takes, and how to index
        what it returns.
        """
        recipe = self._recipe
        forward = self._recording if backward else self._direct["forward"]
        if not recipe.differentiable and not recipe.contract.differentiable:
            forward = torch.no_grad()(forward)
        if recipe.steps:
            taken = [name for name in recipe.for_steps if name != "kernels"]
            return recipe.steps, {"kernels": Kernels(forward)}, taken, ""
        count = len(recipe.results)
        index = "[0]" if count == 1 else f"[:{count}]" if count else " or None"
        return forward, {}, recipe.forward.names, index

    def bare_call(self, values: Mapping[str, Any]) -> BareCall | None:
        """For a call with these checked arguments, if nothing else need run."""
        if not self._is_bare:
            return None
        launch, launches, options = self._recipe.forward, self.launches, dict(values)
        args = [*map(options.pop, self._recipe.contract.positional)]
        given, returned = self._passed_on(args, options)
        made = dict(zip(launch.outputs, launch.allocated([*given.values()]), strict=True))
        kernel = launches.kernel_for(given) if hasattr(launches, "kernel_for") else launches.forward
        inputs = {p.name: native_value(p, given[p.name]) for p in launch.inputs}
        fields = {name: value for name, value in inputs.items() if name in kernel.fields}
        return BareCall(kernel, fields, made, returned)

    def inputs_for(self, /, *args: Any, **options: Any) -> dict[str, Any]:
        """What the forward launch would get for this call, if the op's steps only pass it on."""
        return self._passed_on(args, options)[0]

    def _passed_on(
        self, args: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Any]:
        """The launch's inputs, and what the op returns, with names in place of the outputs."""
        launch, found = self._recipe.forward, dict[str, Any]()

        def note(*inputs: Any, **named: Any) -> tuple[str, ...]:
            given = dict(zip(launch.names, inputs, strict=False)) | named
            found.update(picked(given, launch.names))
            return launch.outputs

        return found, self._as_op(Kernels(note))(*args, **options)

    def run_traced(self, launch: Launch, inputs: Sequence[Any]) -> Any:
        """For a traced program, which may be given other tensors than it was checked with."""
        extension, tensors = self._extension, tensors_in(inputs)
        if not all(tensor.is_cpu for tensor in tensors) and len({t.device for t in tensors}) > 1:
            raise ValueError(f"the tensors of {self._recipe.op} are on different devices")
        device = "cpu" if tensors[0].is_cpu else tensors[0].device.type
        if extension.devices is not None and device not in extension.devices:
            raise ValueError(f"this program runs on {extension.name}, which cannot use {device}")
        if launch.all_matter and not extension._checks_its_inputs:
            with torch.no_grad():
                call = self._recipe.contract.bind(**dict(zip(launch.names, inputs, strict=True)))[0]
            if refusals := list(extension._call_refusals(call, this_machine())):
                raise NoKernelError("the program's backend refuses", {extension.name: refusals})
        return self._direct[launch.name](*inputs)

    def _bound(self, launch: Launch, kernel: Function) -> Function:
        bound = launch.bound_to(kernel, f"{launch.name} of {self._extension.name}")
        return keeping(launch, bound) if self._extension._only_launches else bound

    def _anywhere(self, launch: Launch, operators: Operator) -> Function:
        """The launch for any mode, taking its inputs by place or by name."""
        name, names, count = self._extension.name, launch.names, len(launch.outputs)
        tensor_places = [i for i, p in enumerate(launch.inputs) if p.kind is Tensor]
        list_places = [i for i, p in enumerate(launch.inputs) if p.kind is list]
        operator, transformable, _ = operators
        direct, is_forward = self._direct[launch.name], launch.name == "forward"

        def run(*args: Any, **named: Any) -> Any:
            if len(args) + len(named) != len(names):
                raise TypeError(f"{launch.name} takes all of {', '.join(names)}")
            inputs = [*args, *[named[n] for n in names[len(args) :]]]
            if is_compiling() or not is_unobserved(inputs):
                transformed = not is_compiling() and functorch_active() and not is_functionalizing()
                through = transformable if transformed and transformable else operator
            elif not _wants_grad(inputs, tensor_places):
                return direct(*inputs)
            elif is_forward and self.gradient:
                return self._recording(*inputs)
            else:
                through = operator
            for place in list_places:
                inputs[place] = inputs[place] or []
            returned = through(*inputs, name)
            return (returned,) if count == 1 else returned if count else ()

        return run

    def _with_autograd(self) -> Function:
        """A plain autograd.Function costs a fraction of an operator's registered formula."""
        launch, direct, gradient = self._recipe.forward, self._direct["forward"], self.gradient
        if gradient is None:
            return direct

        def forward(ctx: Any, *inputs: Any) -> Any:
            outputs = direct(*inputs)
            gradient.save(ctx, *inputs, *outputs)
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            return gradient.backward(ctx, grads)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._recipe.op, (torch.autograd.Function,), members)
        # Past the Python wrapper, which only looks for torch.func's transforms.
        apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        inputs = ", ".join(launch.names)
        return define("forward", inputs, [f"return _apply({inputs})"], _apply=apply)

    def _as_op(self, kernels: Kernels) -> Function:
        """It takes checked arguments, as any backend's callable does."""
        recipe, contract = self._recipe, self._recipe.contract
        steps, forward, count = recipe.steps, kernels.forward, len(recipe.results)
        positional, defaults = contract.positional, contract.defaults
        taken = tuple(name for name in recipe.for_steps if name != "kernels") if steps else ()
        # torch.jit cannot see a write to a list's tensors, and drops the launch as dead code.
        writes_lists = any(
            p.kind is list and p.name in recipe.forward.writes for p in recipe.forward.inputs
        )

        def function(*args: Any, **options: Any) -> Any:
            if writes_lists and not is_compiling() and jit_tracing():
                return contract.reference(*args, **options)
            values = {**defaults, **dict(zip(positional, args, strict=True)), **options}
            if steps is not None:
                return steps(kernels=kernels, **picked(values, taken))
            outputs = forward(**values)
            return outputs[0] if count == 1 else tuple(outputs[:count]) if count else None

        def outside_autograd(*args: Any, **options: Any) -> Any:
            # torch.export cannot load a program in which such a block returns nothing.
            if is_compiling() and not any([t.requires_grad for t in tensors_in((args, options))]):
                return function(*args, **options)
            with torch.no_grad():
                return function(*args, **options)

        return function if contract.differentiable else outside_autograd


def only_passes_on(steps: Function) -> Function:
    """Marks steps that launch once, on their own tensors as they are, and return outputs as they
    are. All else that they read must be what a plan tests."""
    _PASSING_ON.add(steps)
    return steps


def has_launches(loaded: object) -> bool:
    """Whether `load` returned launches. A torch module has a `forward` too, but is callable."""
    return not callable(loaded) and callable(getattr(loaded, "forward", None))


def _is_bare(recipe: Recipe, extension: _Extension, launches: Any) -> bool:
    """Whether the op is one native kernel, which takes its arguments as they are and any memory.

    An outside kernel may count on what its op's allocator puts in the outputs.
    """
    is_native = hasattr(launches.forward, "fields") or hasattr(launches, "kernel_for")
    if not (is_native and extension._checks_its_inputs):
        return False
    return recipe.differentiable and (not recipe.steps or recipe.steps in _PASSING_ON)


def _wants_grad(inputs: Sequence[Any], places: Sequence[int]) -> bool:
    if torch.is_grad_enabled():
        for place in places:
            if inputs[place] is not None and inputs[place].requires_grad:
                return True
    return False
