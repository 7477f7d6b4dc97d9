"""From a tape's steps to as few runs of native ones as their order allows, and to their memory."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from kernel_loader._replay.elementwise import natively
from kernel_loader._replay.tape import (
    MADE,
    NativeStep,
    NotReplayableError,
    Step,
    Tape,
    TorchStep,
    View,
)

_ALIGNMENT = 64


def schedule(tape: Tape) -> list[list[Step]]:
    """Runs of steps that are all torch's or all native, in turn."""
    lowered: list[Step] = []
    for step in needed_steps(tape):
        lowered += (isinstance(step, TorchStep) and natively(step)) or (step,)
    # Each goes in the first run of its kind that is not before a step that it must follow.
    written, used = defaultdict[int, int](int), defaultdict[int, int](int)
    runs = defaultdict[int, list[Step]](list)
    for step in lowered:
        run = max([0, *(written[b] for b in step.reads), *(used[b] for b in step.writes)])
        run += run % 2 != isinstance(step, NativeStep)
        runs[run].append(step)
        written.update(dict.fromkeys(step.writes, run))
        used.update({buffer: max(used[buffer], run) for buffer in (*step.reads, *step.writes)})
    return [runs[run] for run in sorted(runs)]


def returned_by(tape: Tape) -> set[int]:
    return {output.buffer for output in tape.outputs if type(output) is View}


def arena_layout(
    tape: Tape, runs: Iterable[Sequence[Step]], buffers: Collection[int]
) -> tuple[dict[int, int], int]:
    """Where each of these buffers starts, and the bytes in all. Later ones reuse dead memory."""
    steps = [*itertools.chain.from_iterable(runs)]
    last = {buffer: i for i, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
    starts: dict[int, int] = {}
    alive: dict[int, tuple[int, int]] = {}
    total = 0
    for i, step in enumerate(steps):
        for buffer in step.writes:
            if buffer in buffers and buffer not in starts:
                size = -(-tape.buffers[buffer].nbytes // _ALIGNMENT) * _ALIGNMENT
                start = 0
                for begin, end in sorted(alive.values()):
                    if begin - start >= size:
                        break
                    start = max(start, end)
                starts[buffer], alive[buffer] = start, (start, start + size)
                total = max(total, start + size)
        alive = {buffer: span for buffer, span in alive.items() if last[buffer] > i}
    return starts, total


def needed_steps(tape: Tape) -> list[Step]:
    """Raises `NotReplayableError`."""
    wanted = returned_by(tape) | {i for i, b in enumerate(tape.buffers) if b.kind != MADE}
    kept = []
    for step in reversed(tape.steps):
        if step.is_needed or not wanted.isdisjoint(step.writes):
            kept.append(step)
            wanted.update(step.reads, step.writes)
    _require_written(tape, kept[::-1])
    return kept[::-1]


def _require_written(tape: Tape, steps: Iterable[Step]) -> None:
    """Memory that no step wrote was filled by code that we did not see, or is a stand-in's."""
    unwritten = {i for i, b in enumerate(tape.buffers) if b.kind == MADE and b.nbytes}
    for reads, writes in [*((s.reads, s.writes) for s in steps), (returned_by(tape), ())]:
        if not unwritten.isdisjoint(reads):
            raise NotReplayableError("it reads memory that no recorded step writes")
        unwritten.difference_update(writes)
