"""A tape, made into a function: torch's steps as lines of Python, and the others as native runs.

A buffer that torch or the caller sees is a tensor of its own. The others share one arena. Both are
made anew for each call, so nothing that was returned is ever written again.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.guard import Guard
from kernel_loader._replay.arguments import Pass
from kernel_loader._replay.results import returning
from kernel_loader._replay.schedule import arena_layout, returned_by, schedule
from kernel_loader._replay.tape import (
    HELD,
    INPUT,
    MADE,
    Constant,
    NotReplayableError,
    Step,
    Tape,
    TorchStep,
    View,
    viewed,
)
from kernel_loader._replay.trial import ANOTHER_RESULT, is_same
from kernel_loader.extensions.core.generated import MISS, Constants, define
from kernel_loader.extensions.core.torch_private import empty_strided_cpu
from kernel_loader.extensions.shared.runner.steps import Place, Steps, library

_ABSOLUTE, _ARENA, _FIRST_INPUT = range(3)  # in a run's table of addresses
_SHARED_ELEMENTS = 1 << 15  # from which a small step gains from more threads
_LINE_BYTES = 400


class Program:
    """It holds the addresses of the model's tensors, and is right only while they stay there."""

    def __init__(self, tape: Tape, given: Pass, held: Sequence[Tensor]) -> None:
        writer = _Writer(tape, given, [tensor.data_ptr() for tensor in held])
        self._run = define("replay", "inputs, held, written", writer.lines, **writer.constants)
        self._check: Any = Guard(given.tensors).check
        self.nbytes = writer.nbytes + _LINE_BYTES * len(writer.lines)
        self.native_calls, self.torch_calls = writer.native_calls, writer.torch_calls

    def run(self, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Any:
        """MISS if the pass would take other steps, or if one raises: its own code will say why.

        But nothing may run again after a write to a state that must be written only once.
        """
        written: list[bool] = []
        try:
            result = self._run(inputs, held, written) if self._check(*inputs) else MISS
        except Exception:
            if written:
                raise
            return MISS
        if result is MISS and written:
            raise RuntimeError("an operator changed its result's layout; use replay=False")
        return result

    def first_run(self, given: Pass, held: Sequence[Tensor]) -> Any:
        try:
            return self.run(given.tensors, held)
        except Exception:  # a trial puts the state back
            return MISS

    def fault(self, found: Any, wanted: Any, start: float) -> str | None:
        return None if is_same(found, wanted) else ANOTHER_RESULT

    def release(self) -> None:
        """It keeps no memory between calls."""


class _Writer:
    def __init__(self, tape: Tape, given: Pass, addresses: Sequence[int]) -> None:
        self._tape, self._addresses, inputs = tape, addresses, len(given.tensors)
        self._writes_once, self._has_written = bool(given.once), False
        self.constants = Constants()
        self.constants.update(array=array, address=Tensor.data_ptr)
        self._constant = self.constants.name
        self.nbytes = self.native_calls = self.torch_calls = 0
        runs, returned = schedule(tape), returned_by(tape)
        by_torch = (step for run in runs for step in run if isinstance(step, TorchStep))
        seen = returned.union(*((*step.reads, *step.writes) for step in by_torch))
        made = {i for i, buffer in enumerate(tape.buffers) if buffer.kind == MADE}
        self._starts, arena_bytes = arena_layout(tape, runs, made - seen)
        self._slots = {buffer: _FIRST_INPUT + inputs + i for i, buffer in enumerate(made & seen)}
        self._defined: set[int] = set()
        arena = self._empty(View(0, torch.uint8, (arena_bytes,), (1,), 0))
        room = self._constant(bytes(8 * len(self._slots)))
        self.lines = [
            f"arena = {arena}",
            "bases = array('Q', (0, address(arena), *map(address, inputs)))",
            f"bases.frombytes({room})",
        ]
        last = {b: i for i, run in enumerate(runs) for s in run for b in (*s.reads, *s.writes)}
        for i, run in enumerate(runs):
            if isinstance(run[0], TorchStep):
                self._by_torch(run, {b for b in self._slots if last.get(b) == i} - returned)
            else:
                self._note_writes(run)
                self._natively(run)
            self._free({buffer for buffer in self._defined - returned if last[buffer] == i})
        names = {view: f"out{i}" for i, view in enumerate(tape.outputs) if type(view) is View}
        self.lines += [f"{name} = {self._spelled(view)}" for view, name in names.items()]
        leaves = (
            names[each] if type(each) is View else self._constant(each) for each in tape.outputs
        )
        self.lines.append(returning([*leaves], tape.structure, self.constants))

    def _by_torch(self, run: Sequence[Any], ending: set[int]) -> None:
        last = {b: i for i, step in enumerate(run) for b in (*step.reads, *step.writes)}
        for i, step in enumerate(run):
            self.torch_calls += 1
            self._note_writes([step])
            keywords = [f"**{self._spelled(step.kwargs)}"] if step.kwargs else []
            arguments = ", ".join([*map(self._spelled, step.args), *keywords])
            self.lines.append(f"found = {self._constant(step.function)}({arguments})")
            if len(step.results) == 1:
                self.lines.append("if type(found) in (list, tuple): (found,) = found")
            for place, result in enumerate(step.results):
                self._take("found" if len(step.results) == 1 else f"found[{place}]", result)
            self._free({b for b in (*step.reads, *step.writes) if b in ending and last[b] == i})

    def _note_writes(self, steps: Sequence[Step]) -> None:
        if self._writes_once and not self._has_written:
            kinds = {self._tape.buffers[buffer].kind for step in steps for buffer in step.writes}
            self._has_written = INPUT in kinds
            self.lines += ["written.append(True)"] * self._has_written

    def _take(self, spelled: str, result: Any) -> None:
        """Native steps trust a layout, and all that follows depends on a number that was read."""
        if type(result) is View:
            name, layout = f"b{result.buffer}", (result.size, result.stride, result.dtype)
            self._defined.add(result.buffer)
            self.lines.append(f"{name} = {spelled}")
            spelled, result = f"({name}.shape, {name}.stride(), {name}.dtype)", layout
        elif result is not None and self._has_written:
            raise NotReplayableError("it reads a value after it has changed its state")
        if result is not None:
            self.lines.append(f"if {spelled} != {self._constant(result)}: return MISS")

    def _natively(self, run: Sequence[Any]) -> None:
        self.native_calls += 1
        for buffer in sorted({b for step in run for b in (*step.reads, *step.writes)}):
            if buffer in self._slots:
                name = self._tensor(buffer)
                self.lines.append(f"bases[{self._slots[buffer]}] = address({name})")
        calls = [
            (step.kernel, [self._place(v) if type(v) is View else v for v in step.values])
            for step in run
        ]
        steps = Steps(calls, together=any(map(_gains_from_threads, run)))
        self.nbytes += steps.nbytes
        self.lines.append(f"{self._constant(steps.run)}(bases)")

    def _place(self, view: View) -> Place:
        kind, place, *_ = self._tape.buffers[view.buffer]
        if kind == HELD:
            base, start = _ABSOLUTE, self._addresses[place]
        elif kind == INPUT:
            base, start = _FIRST_INPUT + place, 0
        elif view.buffer in self._slots:
            base, start = self._slots[view.buffer], 0
        else:  # one that has no bytes may never be written
            base, start = _ARENA, self._starts.get(view.buffer, 0)
        return Place(base, start + view.offset, view.dtype, view.size, view.stride)

    def _spelled(self, value: Any) -> str:
        if type(value) is View:
            tensor, whole = self._tensor(value.buffer), self._tape.buffers[value.buffer].whole
            if value == whole:
                return tensor
            return f"{self._constant(viewed)}({tensor}, {self._constant(value)})"
        if type(value) is list:
            return f"[{', '.join(map(self._spelled, value))}]"
        if type(value) is dict:
            items = (f"{self._constant(k)}: {self._spelled(v)}" for k, v in value.items())
            return f"{{{', '.join(items)}}}"
        return self._constant(value.tensor if type(value) is Constant else value)

    def _tensor(self, buffer: int) -> str:
        """The name of its own tensor, which is allocated here if no step has returned it."""
        kind, place, whole, _ = self._tape.buffers[buffer]
        if kind != MADE:
            return f"{'held' if kind == HELD else 'inputs'}[{place}]"
        if buffer not in self._defined:
            self._defined.add(buffer)
            self.lines.append(f"b{buffer} = {self._empty(whole)}")
        return f"b{buffer}"

    def _empty(self, view: View) -> str:
        layout = map(self._constant, (view.size, view.stride, view.dtype))
        return f"{self._constant(empty_strided_cpu)}({', '.join(layout)})"

    def _free(self, buffers: set[int]) -> None:
        if buffers := buffers & self._defined:
            self._defined -= buffers
            self.lines.append(f"del {', '.join(f'b{buffer}' for buffer in sorted(buffers))}")


def _gains_from_threads(step: Step) -> bool:
    kernel, values = step[:2]
    is_small = kernel in (library().combine, library().look_up)
    return not is_small or math.prod(values[-1].size) >= _SHARED_ELEMENTS
