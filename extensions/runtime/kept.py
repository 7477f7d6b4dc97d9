"""Launches that repeat on a GPU: recorded once, then made straight on the compiled kernels.

A kernel is compiled for its integers, dtypes and device, and for which addresses are multiples of
16. So a recording serves only calls with equal constants and layouts, and with aligned tensors.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernel_loader.extensions.core.generated import Constants, define
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.torch_private import empty_strided_cuda, is_alias_of, tree_leaves
from kernel_loader.extensions.core.waiting import is_capturing
from kernel_loader.extensions.runtime.launch import Launch

Function = Callable[..., Any]

CALLS_BEFORE_KEEPING = 24  # by then they have cost about what recording does
_MOST_LAYOUTS = 1024
_MOST_STARTS = 8  # all of their scratch memory is held at once
_ALIGNMENT = 16
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_DESCRIBING = {
    *("shape", "size", "stride", "dim", "ndim", "numel", "__len__", "is_contiguous", "nbytes"),
    *("dtype", "element_size", "itemsize", "is_floating_point"),
    *("device", "get_device", "is_cpu", "is_cuda"),
}
_VIEWING = {
    *("view", "reshape", "flatten", "unflatten", "contiguous", "expand", "squeeze", "unsqueeze"),
    *("__getitem__", "narrow", "transpose", "permute", "t", "T", "mT", "detach"),
}


class Start(NamedTuple):
    """One start of a compiled kernel: `run(*grid, stream(), *arguments)`."""

    run: Function
    grid: tuple[int, ...]
    stream: Callable[[], int | None]  # None while it must be started in the ordinary way
    arguments: tuple[Any, ...]  # an address will do for each tensor
    owner: object  # of the loaded code


class _Thread(threading.local):
    recorder: "_Recorder | None" = None


thread = _Thread()


def keeping(launch: Launch, ordinary: Function) -> Function:
    """`ordinary`, for a backend whose launch depends on nothing but layouts and constants."""
    if any(parameter.kind is list for parameter in launch.inputs):
        return ordinary
    kept: dict[Any, Function] = {}
    calls: dict[Any, int] = {}

    def learn(key: Any, *inputs: Any) -> Any:
        for table in (calls, kept):
            if len(table) >= _MOST_LAYOUTS:
                table.clear()
        calls[key] = count = calls.get(key, 0) + 1
        if count <= CALLS_BEFORE_KEEPING or not _may_record(inputs):
            return ordinary(*inputs)
        recorder = _Recorder(launch, inputs)
        outputs = recorder.run(ordinary, inputs)
        kept[key] = recorder.function(outputs, ordinary)
        return outputs

    layout = "None if {0} is None else ({0}.shape, {0}.stride(), {0}.dtype, {0}.device)"
    key = "".join(f"{layout if p.kind is Tensor else '{}'},".format(p.name) for p in launch.inputs)
    names = ", ".join(launch.names)
    body = [
        f"_function = _find(_key := ({key}))",
        f"return _learn(_key, {names}) if _function is None else _function({names})",
    ]
    return define(launch.name, names, body, _find=kept.get, _learn=learn)


def _may_record(inputs: Sequence[Any]) -> bool:
    """Not in a capture, where a backend leaves out the checks that would wait."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if thread.recorder or not tensors or not is_unobserved(tensors):
        return False
    return not (is_capturing(tensors[0].device) or any(t.data_ptr() % _ALIGNMENT for t in tensors))


class _Recorder(TorchFunctionMode):
    """It finds where each tensor of a start lies, and sees that nothing else is done."""

    def __init__(self, launch: Launch, inputs: Sequence[Any]) -> None:
        super().__init__()
        named = zip(launch.names, inputs, strict=True)
        self._launch, self._starts = launch, list[Start]()
        self._given = {name: each for name, each in named if isinstance(each, Tensor)}
        self._made: dict[str, Tensor] = {}
        # By id: the tensor, and the name of the one that it lies in.
        self._known = {id(tensor): (tensor, name) for name, tensor in self._given.items()}
        self._is_whole = len(self._known) == len(self._given)  # or two could come apart

    def run(self, ordinary: Function, inputs: Sequence[Any]) -> Any:
        thread.recorder = self
        try:
            with self:
                return ordinary(*inputs)
        finally:
            thread.recorder = None

    def add(self, start: Start | None) -> None:
        """None stands for one that cannot be repeated."""
        if start is None or len(self._starts) == _MOST_STARTS:
            self._is_whole = False
        elif self._is_whole:
            self._starts.append(start)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", None)
        name = getattr(func.__self__, "__name__", None) if name == "__get__" else name
        if name in _DESCRIBING or not self._is_whole:
            return result
        if name in _ALLOCATING and "out" not in (kwargs or ()):
            self._made[own := f"_made{len(self._made)}"] = result
            self._known[id(result)] = result, own
        elif name in _VIEWING and id(args[0]) in self._known and is_alias_of(result, args[0]):
            self._known[id(result)] = result, self._known[id(args[0])][1]
            self._is_whole = not any(map(torch.is_tensor, tree_leaves((args[1:], kwargs))))
        else:
            self._is_whole = False
        return result

    def function(self, outputs: Sequence[Tensor | None], ordinary: Function) -> Function:
        """What was recorded, or `ordinary` if that is not all that the call did."""
        wholes, made = self._given | self._made, {id(t): name for name, t in self._made.items()}
        if not (self._is_whole and self._starts and self._is_placed(outputs, wholes)):
            return ordinary
        constants, names = Constants(), ", ".join(self._launch.names)
        constant, addresses = constants.name, {name: f"_at_{name}" for name in wholes}

        def spelled(value: Any) -> str:
            if isinstance(value, Tensor):
                name = self._known[id(value)][1]
                offset = value.data_ptr() - wholes[name].data_ptr()
                return f"{addresses[name]} + {offset}" if offset else addresses[name]
            if _tensors_in(value):
                return f"({''.join(f'{spelled(item)}, ' for item in value)})"
            return constant(value)

        step_aside = f"return {constant(ordinary)}({names})"
        body = [f"if (_stream := {constant(self._starts[0].stream)}()) is None: {step_aside}"]
        for name, tensor in self._made.items():
            layout = map(constant, (tuple(tensor.shape), tensor.stride()))
            allocate, last = _allocator(tensor)
            body.append(
                f"{name} = {constant(allocate)}({', '.join([*layout, *map(constant, last)])})"
            )
        body += [f"{address} = {name}.data_ptr()" for name, address in addresses.items()]
        body.append(f"if ({' | '.join(addresses.values())}) % {_ALIGNMENT}: {step_aside}")
        for start in self._starts:
            given = [*map(constant, start.grid), "_stream", *map(spelled, start.arguments)]
            body.append(f"{constant(start.run)}({', '.join(given)})")
        note_change = constant(torch.autograd.graph.increment_version)
        body += [f"{note_change}({name})" for name in self._launch.writes if name in self._given]
        results = ("None" if out is None else made[id(out)] for out in outputs)
        body.append(f"return ({''.join(f'{result}, ' for result in results)})")
        function = define(self._launch.name, names, body, **constants)
        vars(function)["owners"] = [start.owner for start in self._starts]
        return function

    def _is_placed(self, outputs: Sequence[Tensor | None], wholes: dict[str, Tensor]) -> bool:
        """Whether each tensor can be found again. One with no elements has no address."""
        used = _tensors_in(tuple(start.arguments for start in self._starts))
        made = {*map(id, self._made.values())}
        return (
            all(id(tensor) in self._known and tensor.numel() for tensor in used)
            and all(out is None or id(out) in made for out in outputs)
            and len({tensor.device for tensor in wholes.values()}) == 1
            and not any(tensor.data_ptr() % _ALIGNMENT for tensor in wholes.values())
        )


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _allocator(like: Tensor) -> tuple[Function, tuple[Any, ...]]:
    """A function of a shape, strides and these further arguments."""
    if like.is_cuda and empty_strided_cuda:  # on the current device, as a start is
        return empty_strided_cuda, (like.dtype,)
    return functools.partial(torch.empty_strided, dtype=like.dtype, device=like.device), ()
