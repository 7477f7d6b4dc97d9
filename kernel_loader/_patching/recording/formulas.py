"""Which of our formulas a run of recorded steps computes, however it is spelled.

The steps are run in float64 on a sample. Only steps without thresholds count, so nothing can hide
between the sample's points.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader._patching.activations import QUICK_FACTOR, QUICK_GELU
from kernel_loader._patching.norms import NormFormula
from kernel_loader._patching.products import GELU, RELU, SILU, TANH_GELU
from kernel_loader._patching.recording.steps import (
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    SMOOTH,
    WHOLE_NORMS,
    Kind,
    Step,
    Tape,
    evaluated,
    leaves,
    require_layout,
    sample_shape,
)
from kernel_loader.nn._fit import NARROW_DTYPES, is_usual_eps

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    SILU: F.silu,
    GELU: F.gelu,
    TANH_GELU: lambda x: F.gelu(x, approximate="tanh"),
    QUICK_GELU: lambda x: x * torch.sigmoid(QUICK_FACTOR * x),
}
_TOLERANCE = 1e-6  # constants are written to eight digits or so


class Activation(NamedTuple):
    code: int
    input: Step
    steps: tuple[Step, ...]  # the last is its result


class RecordedNorm(NamedTuple):
    formula: NormFormula
    x: Step
    gate: Step | None
    weight: Step | None
    bias: Step | None


def activations_in(steps: Sequence[Step]) -> Iterator[Activation]:
    origins: dict[Step, Step] = {}  # for a function of one tensor, that tensor
    for step in steps:
        sources = {origins.get(operand, operand) for operand in step.operands}
        if step.kind is not Kind.RESULT:
            continue
        if step.name in ELEMENTWISE and len(sources) == 1:
            origins[step] = sources.pop()
        if step.name == "relu" and len(step.operands) == 1:
            yield Activation(RELU, step.operands[0], (step,))
        elif step in origins:
            for start in dict.fromkeys((origins[step], *step.operands)):
                inner = step.ancestry() - start.ancestry()
                own = tuple(each for each in steps if each in inner)
                if (code := _activation_code(start, own)) is not None:
                    yield Activation(code, start, own)
                    break


def _activation_code(start: Step, steps: Sequence[Step]) -> int | None:
    x = torch.cat([torch.linspace(-9, 9, 37), torch.tensor([-300, -40, 1e-3, 40, 300])]).double()
    got = _attempt(lambda: evaluated(steps, {start: x.clone()})[steps[-1]])
    return next((code for code, f in _ACTIVATIONS.items() if _agrees(got, f(x), 1.0)), None)


def may_be_norm(tape: Tape) -> bool:
    """Whether it is one smooth formula with a reduction. Its constants may yet rule it out."""
    steps = [step for step in tape.steps if step.like is None and step.kind is not Kind.SIZE]
    is_smooth = all(step.kind is Kind.RESULT and step.name in SMOOTH for step in steps)
    reduces = any(step.name in REDUCTIONS | WHOLE_NORMS for step in steps)
    return not tape.doubt and isinstance(tape.result, Step) and is_smooth and reduces


def norm_of(tape: Tape) -> RecordedNorm | None:
    """If the whole tape is a norm. The answer holds for these layouts, so they join its facts."""
    if not may_be_norm(tape):
        return None
    used = tape.result.ancestry()
    steps = [step for step in tape.steps if step in used]
    inputs, held = ([s for s in steps if s.kind is kind] for kind in (Kind.INPUT, Kind.OWN))
    for step in inputs:
        require_layout(tape.facts, step)
    if not (1 <= len(inputs) <= 2 and len(held) <= 2 and inputs[0].like[1]):
        return None
    dtype, shape = inputs[0].like
    if misfits := [step for step in held if step.like != (dtype, shape[-1:])]:
        require_layout(tape.facts, misfits[0])  # the op's own check covers those that fit
        return None
    dtypes = _attempt(lambda: _dtypes(steps, [*inputs, *held]))
    if dtype not in NARROW_DTYPES or not shape[-1] or not dtypes or dtypes[-1] is not dtype:
        return None
    if not {*dtypes} <= {dtype, torch.float32, torch.float64}:  # it rounds on purpose
        return None
    widens = torch.float32 in dtypes
    keeps_layout = not any(step.name in RESHAPES | WHOLE_NORMS for step in steps)
    for eps in _epsilons(steps):
        for x, gate, weight, bias, *settings in _confirmed(steps, inputs, held, eps):
            formula = NormFormula(eps, *settings, widens, keeps_layout)  # type: ignore[call-arg]
            return RecordedNorm(formula, x, gate, weight, bias)
    return None


def is_product(tape: Tape) -> bool:
    """Whether it is `x @ weight.T + bias`, whatever the settings, dtypes and sizes."""
    names = {"", "linear", "matmul", "t", "transpose", "add", "contiguous"}
    if tape.doubt or tape.facts.has_settings or not {s.name for s in tape.steps} <= names:
        return False
    given = [step for step in tape.steps if step.like is not None]
    x, *held = sorted(given, key=lambda step: (step.kind is Kind.OWN, -len(step.like[1])))
    samples = {step: _sample(step.like[1], seed) for seed, step in enumerate(held)}

    def agrees(rows: tuple[int, ...]) -> bool:
        values = {x: _sample((*rows, x.like[1][-1]), 9), **samples}
        return _agrees(evaluated(tape.steps, values)[tape.result], F.linear(*values.values()))

    return bool(_attempt(lambda: all(map(agrees, [(), (2,), (3, 2), (2, 3, 4)]))))


def _dtypes(steps: Sequence[Step], given: Sequence[Step]) -> list[torch.dtype]:
    ones = {step: torch.ones(sample_shape(step, 0), dtype=step.like[0]) for step in given}
    values = evaluated(steps, ones)
    return [values[step].dtype for step in steps if isinstance(values[step], Tensor)]


def _epsilons(steps: Sequence[Step]) -> list[float]:
    constants = leaves([(step.args, step.keywords) for step in steps])
    defaults = [1e-5, torch.finfo(torch.float32).eps] * any(s.name in WHOLE_NORMS for s in steps)
    return sorted({*filter(is_usual_eps, constants), *defaults})


def _confirmed(
    steps: Sequence[Step], inputs: Sequence[Step], held: Sequence[Step], eps: float
) -> list[tuple[Any, ...]]:
    """The readings of the steps that give their values, for rows far below eps and far above."""
    gatings = [None] if len(inputs) == 1 else [True, False]
    readings = [
        (x, gate, weight, bias, centered, offset, gates_first)
        for x, gate in (_padded(order) for order in itertools.permutations(inputs))
        for weight, bias in (_padded(order) for order in itertools.permutations(held))
        for centered in (False, True)
        for offset in (0, 1)[: 1 + bool(held)]
        for gates_first in gatings
        if (centered or bias is None) and not (gate is not None and (centered or offset))
    ]
    for trial, scale in enumerate((1.0, math.sqrt(eps), eps, 1e3)):
        given: dict[Any, Any] = {
            step: _sample(sample_shape(step, trial % 2), seed) * (scale if step in inputs else 1)
            for seed, step in enumerate((*inputs, *held))
        }
        got = _attempt(lambda: evaluated(steps, given, exact=True)[steps[-1]])  # noqa: B023
        readings = [
            reading
            for reading in readings
            if _agrees(got, _attempt(_normed, eps, *map(given.get, reading[:4]), *reading[4:]))
        ]
    return readings


def _padded(steps: tuple[Step, ...]) -> tuple[Step | None, ...]:
    return (*steps, None, None)[:2]


def _normed(
    eps: float,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: bool,
    offset: int,
    gates_first: bool | None,
) -> Tensor:
    factor = 1 if gate is None else F.silu(gate)
    x = x * factor if gates_first else x
    x = x - x.mean(-1, keepdim=True) if centered else x
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    x = x * (1 if weight is None else weight + offset) + (0 if bias is None else bias)
    return x if gates_first else x * factor


def _sample(shape: Sequence[int], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64) + 0.4


def _attempt(compute: Callable[..., Any], *args: Any) -> Any:
    try:
        return compute(*args)
    except Exception:  # such as a view that only suits other sizes
        return None


def _agrees(got: Any, want: Any, scale: float | None = None) -> bool:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor) and got.shape == want.shape):
        return False
    least = _TOLERANCE * (scale or float(want.abs().mean()))
    return got.dtype is want.dtype and torch.allclose(got, want, _TOLERANCE, least)
