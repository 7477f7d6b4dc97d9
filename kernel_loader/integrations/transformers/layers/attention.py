"""Attention layers, which differ too much to rewrite: each runs its own code, on our parts.

The code gets our rotary embedding in place of its module's. In inference it also gets a stand-in
for `self`, whose projections of one input are made in one call, or whose latents stay as they are.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from kernel_loader._patching.products import called, is_plain_inference, project
from kernel_loader._patching.scope import with_globals
from kernel_loader.integrations.transformers.configs import NAME
from kernel_loader.integrations.transformers.layers.code import (
    bare_forward,
    turns_halves,
)
from kernel_loader.integrations.transformers.layers.latent import (
    EXPAND,
    expands_latents,
    is_a_step,
    unexpanded,
)
from kernel_loader.integrations.transformers.layers.rotary import ROTARY, rotary

Forward = Callable[..., Any]

_INPUT_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"))
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj")
_READS, _HARMLESS = ("LOAD_ATTR", "LOAD_METHOD"), ("shape", "size", "dtype", "device")


def attention_forward(stock: Any) -> tuple[Forward, str] | None:
    """The replacement of its `forward`, and the ops that this adds."""
    function, old_keywords = bare_forward(stock)
    if function is None or "ALL_ATTENTION_FUNCTIONS" not in (words := function.__code__.co_names):
        return None
    module, scope = function.__globals__, {}
    if ROTARY in words and turns_halves(module.get(ROTARY)):
        scope[ROTARY] = functools.partial(rotary, module, module[ROTARY])
    inputs = next((names for names in _INPUT_PROJECTIONS if _are_joint(names, function)), ())
    inputs = inputs if _leaves_self_alone(stock, function) else ()
    is_latent = expands_latents(stock, function) and _leaves_self_alone(stock, function, EXPAND)
    if not (inputs or is_latent or ROTARY in scope):
        return None
    outputs = [name for name in _OUTPUT_PROJECTIONS if name in words]
    code, first = with_globals(function, scope), function.__code__.co_varnames[1]
    expand = getattr(stock, EXPAND, None)

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if is_compiling() or not old_keywords.isdisjoint(keywords) or _is_kernelized(self):
            return stock.forward(self, *args, **keywords)
        x = args[0] if args else keywords.get(first)
        if inputs and is_plain_inference(x):
            self = _with_projections(self, x, inputs, outputs)
        elif is_latent and is_a_step(x) and getattr(stock, EXPAND) is expand:
            self = _with_latents(self, x, outputs)
        return code(self, *args, **keywords)

    ops = ["rotary_embedding"] * (ROTARY in scope) + ["linear"] * bool(inputs)
    ops += ["latent_attention"] * is_latent
    return forward, ", ".join(ops)


def _is_kernelized(layer: Module) -> bool:
    """Whether the `kernels` package has given it a function of the user's choice."""
    for function in layer.__dict__.get("_kernel_funcs", {}).values():
        own = function.__dict__.get("forward")
        if own is not None and getattr(own, "__func__", None) is not type(function).forward:
            return True
    return False


def _are_joint(names: tuple[str, ...], function: Any) -> bool:
    """Whether it calls all these layers, one after another, on its first argument as it came."""
    steps, first = [*dis.get_instructions(function)], function.__code__.co_varnames[1]
    places = [i for i, step in enumerate(steps) if step.opname in _READS and step.argval in names]
    if sorted(steps[i].argval for i in places) != sorted(names):
        return False
    if any(steps[i + 1].argval != first for i in places):
        return False
    if any("JUMP" in step.opname for step in steps[places[0] : places[-1]]):
        return False
    # Any other use of it might change it.
    uses = [i for i, step in enumerate(steps[: places[-1]]) if first in _operands(step)]
    return all(i - 1 in places or steps[i + 1].argval in _HARMLESS for i in uses)


def _operands(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _leaves_self_alone(stock: type, function: Any, *harmless: str) -> bool:
    """What the code stored in a stand-in would be lost."""
    code = function.__code__
    methods = {name for name in code.co_names if inspect.isroutine(getattr(stock, name, None))}
    steps = {step.opname for step in dis.get_instructions(code)}
    return not (
        methods - {*dir(Module), *harmless}
        or code.co_freevars
        or {"STORE_ATTR", "DELETE_ATTR"} & steps
    )


def _with_projections(layer: Any, x: Any, inputs: tuple[str, ...], outputs: list[str]) -> Any:
    layers = [layer._modules.get(name) for name in inputs]
    if not _attends_by_ours(layer) or (results := project(x, layers)) is None:
        return layer
    ready = zip(inputs, layers, results, strict=True)
    return _stand_in(layer, outputs, {name: _Projected(each, x, out) for name, each, out in ready})


def _with_latents(layer: Any, x: Any, outputs: list[str]) -> Any:
    if not _attends_by_ours(layer) or EXPAND in layer.__dict__:
        return layer
    return _stand_in(layer, outputs, {EXPAND: functools.partial(unexpanded, layer, x.shape[1])})


def _attends_by_ours(layer: Any) -> bool:
    """Another attention function might keep something in the layer."""
    return getattr(layer.__dict__.get("config"), "_attn_implementation_internal", None) == NAME


def _stand_in(layer: Any, outputs: list[str], replaced: dict[str, Any]) -> Any:
    stand_in = object.__new__(type(layer))
    own = stand_in.__dict__
    own.update(layer.__dict__)
    own.update(replaced)
    for name in outputs:
        if (child := own["_modules"].get(name)) is not None:
            own[name] = _Projected(child, None, None)
    return stand_in


class _Projected:
    """A linear layer whose output for one input is ready."""

    __slots__ = ("_input", "_layer", "_output")

    def __init__(self, layer: Module, x: Tensor | None, output: Tensor | None) -> None:
        self._layer, self._input, self._output = layer, x, output

    def __call__(self, x: Any, *others: Any, **keywords: Any) -> Any:
        if others or keywords:
            return self._layer(x, *others, **keywords)
        if x is not self._input:
            return called(self._layer, x)
        self._input = None  # its user may change it in place
        return self._output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
