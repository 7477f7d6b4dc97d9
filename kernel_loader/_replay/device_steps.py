"""A tape's steps as a graph may hold them: none waits for the device, and few are left."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._replay.joining import joined
from kernel_loader._replay.results import returning
from kernel_loader._replay.schedule import needed_steps, returned_by
from kernel_loader._replay.tape import (
    HELD,
    INPUT,
    MADE,
    Constant,
    NotReplayableError,
    Tape,
    TorchStep,
    View,
    viewed,
)
from kernel_loader.extensions.core.generated import Constants, define
from kernel_loader.extensions.core.torch_private import tree_leaves

# Another library's operator may keep a state on the host, or talk to other processes.
_NAMESPACES = ("aten", "kernel_loader", "flash_attn", "flash_attn_3")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceSteps:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        """Raises `NotReplayableError`."""
        steps: list[Any] = needed_steps(tape)
        for step in steps:
            _require_no_wait(step)
        returned = returned_by(tape)
        self._tape, self._device, self.steps = tape, device, joined(steps, returned)
        self._returned = sorted(b for b in returned if tape.buffers[b].kind == MADE)
        if any(_has_gaps(tape.buffers[buffer].whole) for buffer in self._returned):
            raise NotReplayableError("it returns a tensor that has gaps")
        self.result = self._result()
        last = {b: i for i, step in enumerate(self.steps) for b in (*step.reads, *step.writes)}
        self._ending: list[list[int]] = [[] for _ in self.steps]
        for buffer in last.keys() - returned:
            self._ending[last[buffer]].append(buffer)
        self.dtypes = {tape.buffers[buffer].whole.dtype for buffer in last}
        self.peak_bytes, alive = 0, dict[int, int]()
        for step, ending in zip(self.steps, self._ending, strict=True):
            alive.update({buffer: tape.buffers[buffer].nbytes for buffer in step.writes})
            self.peak_bytes = max(self.peak_bytes, sum(alive.values()))
            for buffer in ending:
                alive.pop(buffer, None)

    def run(
        self, held: Sequence[Tensor], states: Sequence[Tensor], others: Sequence[Tensor]
    ) -> list[Tensor]:
        """Returns the new tensors in which the result lies."""
        given, tensors = {HELD: held, INPUT: (*states, *others)}, dict[int, Tensor]()

        def whole(buffer: int) -> Tensor:
            kind, place, (_, dtype, size, stride, _), _ = self._tape.buffers[buffer]
            if kind != MADE:
                return given[kind][place]
            if buffer not in tensors:
                made = torch.empty_strided(size, stride, dtype=dtype, device=self._device)
                tensors[buffer] = made
            return tensors[buffer]

        def real(value: Any) -> Any:
            if type(value) is View:
                return self._part(whole(value.buffer), value)
            if type(value) in (list, tuple):
                return type(value)(map(real, value))
            return value.tensor if type(value) is Constant else value

        try:
            for step, ending in zip(self.steps, self._ending, strict=True):
                keywords = {name: real(value) for name, value in step.kwargs.items()}
                tensors.update(_made(step, step.function(*real(step.args), **keywords)))
                for buffer in ending:
                    tensors.pop(buffer, None)
            return [*map(whole, self._returned)]
        finally:
            tensors.clear()  # `real` holds itself, and so would hold these until a collection

    def _result(self) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Any]:
        """A function from the inputs and the new tensors to what the pass returns."""
        known, leaves = Constants(), []
        for leaf in self._tape.outputs:
            if type(leaf) is not View:
                leaves.append(known.name(leaf))
                continue
            kind, place, whole, _ = self._tape.buffers[leaf.buffer]
            own = (
                f"made[{self._returned.index(leaf.buffer)}]" if kind == MADE else f"inputs[{place}]"
            )
            leaves.append(own if leaf == whole else f"viewed({own}, {known.name(leaf)})")
        line = returning(leaves, self._tape.structure, known)
        return define("result", "inputs, made", [line], viewed=viewed, **known)

    def _part(self, whole: Tensor, view: View) -> Tensor:
        return whole if view == self._tape.buffers[view.buffer].whole else viewed(whole, view)


def _made(step: TorchStep, found: Any) -> dict[int, Tensor]:
    """Later views trust the layout. Attention also returns seeds, which differ in a capture."""
    made = {}
    for result, tensor in zip(step.results, _as_sequence(found), strict=True):
        if type(result) is View and isinstance(tensor, Tensor):
            layout = result.size, result.stride, result.dtype
            if (tensor.shape, tensor.stride(), tensor.dtype) == layout:
                made[result.buffer] = tensor
            elif tensor.is_floating_point() or not step.function.__name__.count("attention"):
                raise NotReplayableError(f"{step.function} lays its result out in another way")
    return made


def _as_sequence(found: Any) -> Sequence[Any]:
    return found if type(found) in (list, tuple) else (found,)


def _has_gaps(view: View) -> bool:
    """If so, a clone has other strides."""
    dims = sorted(pair for pair in zip(view.stride, view.size, strict=True) if pair[1] > 1)
    ends = [1, *(stride * size for stride, size in dims)]
    return 0 not in view.size and [stride for stride, _ in dims] != ends[:-1]


def _require_no_wait(step: TorchStep) -> None:
    function: Any = step.function
    if function is Tensor.clone:
        return
    if getattr(function, "namespace", "aten") not in _NAMESPACES:
        raise NotReplayableError(f"it calls {function}, which a graph may not hold")
    if not hasattr(function, "tags"):
        waits = True
    elif function.overloadpacket.__name__ in _INDEXING:
        indices = tree_leaves(step.args[1], lambda each: type(each) is View)
        waits = any(each and each.dtype in (torch.bool, torch.uint8) for each in indices)
    else:
        waits = not _WAITING.isdisjoint(function.tags) and step.kwargs.get("output_size") is None
    if waits:
        raise NotReplayableError(f"it waits for the device in {function.__name__}")
