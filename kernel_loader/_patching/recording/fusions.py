"""Finding the runs of recorded steps that one call of ours computes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F

from kernel_loader._patching import functions
from kernel_loader._patching.activations import GATING, LONE_OPS, QUICK_GELU, activated, gated
from kernel_loader._patching.norms import gated_normed, normed, summed_and_normed
from kernel_loader._patching.products import NO_ACTIVATION, project
from kernel_loader._patching.recording.formulas import RecordedNorm, activations_in
from kernel_loader._patching.recording.steps import NORMS, Kind, Step, Tape
from kernel_loader._patching.routing import attend_for
from kernel_loader._sdpa.function import TORCH_SDPA
from kernel_loader.extensions.ops.fused import MOST_WEIGHTS

_SYNONYMS = {"multiply": "mul"}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: functions.linear,
    F.layer_norm: functions.layer_norm,
    F.rms_norm: functions.rms_norm,
}


class Variable(NamedTuple):
    name: str


class NormOf(NamedTuple):
    """What a norm layer does to this tensor, as found at each call."""

    layer: Variable
    x: Step


class Fusion(NamedTuple):
    """A call that gives its outputs, or None, in which case the covered steps run."""

    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    covered: frozenset[Step]
    outputs: tuple[Step, ...]
    place: Step  # where it runs
    is_product: bool = False  # then it is for plain inference, and gives a list


Finder = Callable[["Graph", Step], Fusion | None]
Tiers = Sequence[Sequence[Finder]]


class Graph:
    """A tape as a flow of values, in which `contiguous` and `clone` count for nothing."""

    def __init__(self, tape: Tape, norm: RecordedNorm | None) -> None:
        self.tape, self.norm = tape, norm
        self.result = Step(Kind.RESULT, args=(tape.result,))
        needed = self.result.ancestry().union(
            *(step.ancestry() for step in tape.steps if step.kind is not Kind.SIZE)
        )
        self.steps = [step for step in tape.steps if step in needed and not step.is_given]
        self.order = {step: place for place, step in enumerate((*tape.steps, self.result))}
        self.users: dict[Step, list[Step]] = defaultdict(list)
        for step in (*self.steps, self.result):
            for operand in () if _is_layout(step) else step.operands:
                self.users[source(operand)].append(step)
        self.activations = {found.steps[-1]: found for found in activations_in(self.steps)}

    def fusion(
        self, op: str, function: Any, args: Any, covered: Iterable[Step], *outputs: Step
    ) -> Fusion | None:
        """None if a result that it would not give is used elsewhere."""
        covered = frozenset(covered)
        inner = {step for step in covered if step not in outputs and not _is_layout(step)}
        if not all(covered.issuperset(self.users[step]) for step in inner):
            return None
        for step in covered:  # the call reads the original of a copy
            copies = [each for each in step.ancestry() if _is_copy_for(each, step)]
            if not self.is_undisturbed((*copies, step)):
                return None
        covered |= {step for step in self.steps if _is_layout(step) and source(step) in inner}
        return Fusion(op, function, args, {}, covered, outputs, outputs[0])

    def is_undisturbed(self, steps: Iterable[Step]) -> bool:
        """Whether no layer that may write in place is called among them."""
        places = [self.order[step] for step in steps]
        between = self.tape.steps[min(places) : max(places)]
        return not any(step.kind is Kind.UNKNOWN for step in between)


def fusions_in(graph: Graph, steps: Sequence[Step], tiers: Tiers) -> Iterator[tuple[Fusion, Tiers]]:
    """Those that do not overlap, each with the tiers that are left for its own steps."""
    free = set(steps)
    for rank, tier in enumerate(tiers):
        for finder, step in itertools.product(tier, reversed(steps)):
            if step in free and (found := finder(graph, step)) and found.covered <= free:
                free -= found.covered
                yield found, tiers[rank + 1 :]


def source(step: Step) -> Step:
    while _is_layout(step):
        step = step.args[0]
    return step


def _is_layout(step: Step) -> bool:
    return step.name in ("contiguous", "clone") and len(step.args) == 1 and not step.keywords


def _is_copy_for(copy: Step, user: Step) -> bool:
    return _is_layout(copy) and source(copy) in map(source, user.operands)


def _pairs(step: Step, name: str) -> list[tuple[Step, Step]]:
    """The two operands of a plain sum or product, in both orders."""
    if (
        _SYNONYMS.get(step.name, step.name) != name
        or step.keywords
        or len(step.args) != 2
        or len(step.operands) != 2
    ):
        return []
    first, second = map(source, step.operands)
    return [(first, second), (second, first)] if first is not second else []


def _whole_norm(graph: Graph, step: Step) -> Fusion | None:
    if graph.norm is None or step is not graph.tape.result:
        return None
    formula, x, gate, weight, bias = graph.norm
    steps = frozenset(graph.steps)
    if gate is not None:
        op, args = "rms_norm, silu_and_mul", (formula, x, gate, weight)
        return Fusion(op, gated_normed, args, {}, steps, (step,), step)
    op = "layer_norm" if formula.centered else "rms_norm"
    return Fusion(op, normed, (formula, x, weight, bias), {}, steps, (step,), step)


def _normed_sum(graph: Graph, step: Step) -> Fusion | None:
    if step.kind is not Kind.RMS_NORM:
        return None
    total = step.args[0]
    pairs = _pairs(total, "add")
    if not pairs or not graph.is_undisturbed((total, step)):
        return None
    if any(total in other.operands for other in graph.tape.steps[: graph.order[step]]):
        return None
    residual, x = pairs[0]
    args = (NormOf(Variable(step.source), x), x, residual)
    return graph.fusion("add_rms_norm", summed_and_normed, args, (total, step), step, total)


def _product(
    graph: Graph, linears: Sequence[Step], after: Sequence[Step], *settings: Any
) -> Fusion | None:
    inputs = {source(step.args[0]) for step in linears if step.kind is Kind.LINEAR}
    if any(step.kind is not Kind.LINEAR for step in linears) or len(inputs) != 1:
        return None
    if not graph.is_undisturbed((*linears, *after)):
        return None
    args = (inputs.pop(), tuple(Variable(step.source) for step in linears), *settings)
    found = graph.fusion(
        "fused_linear", project, args, (*linears, *after), *(after[-1:] or linears)
    )
    return found and found._replace(is_product=True)


def _gated_product(graph: Graph, step: Step) -> Fusion | None:
    for gate, up in _pairs(step, "mul"):
        if (activation := graph.activations.get(gate)) and activation.code in GATING:
            linears = (source(activation.input), up)
            return _product(graph, linears, (*activation.steps, step), activation.code, True)
    return None


def _activated_product(graph: Graph, step: Step) -> Fusion | None:
    activation = graph.activations.get(step)
    if activation is None or activation.code == QUICK_GELU:
        return None
    if any(_gating(graph, user) for user in graph.users[step]):  # training fuses those two
        return None
    return _product(graph, (source(activation.input),), activation.steps, activation.code)


def _summed_product(graph: Graph, step: Step) -> Fusion | None:
    found = (
        _product(graph, (linear,), (step,), NO_ACTIVATION, False, residual)
        for linear, residual in _pairs(step, "add")
    )
    return next(filter(None, found), None)


def _joint_product(graph: Graph, step: Step) -> Fusion | None:
    if step.kind is not Kind.LINEAR:
        return None
    linears = [user for user in graph.users[source(step.args[0])] if user.kind is Kind.LINEAR]
    are_ready = all(graph.order[each.args[0]] < graph.order[linears[0]] for each in linears)
    return _product(graph, linears, ()) if are_ready and 1 < len(linears) <= MOST_WEIGHTS else None


def _lone_product(graph: Graph, step: Step) -> Fusion | None:
    return _product(graph, (step,), ())


def _after_norm(finder: Finder) -> Finder:
    def find(graph: Graph, step: Step) -> Fusion | None:
        product = finder(graph, step)
        if product is None or (norm := product.args[0]).kind not in NORMS:
            return None
        x, covered = norm.args[0], (*product.covered, norm)
        found = graph.fusion(
            "fused_linear", project, (x, *product.args[1:]), covered, *product.outputs
        )
        if found is None or norm in product.args[1:] or not graph.is_undisturbed(covered):
            return None
        return found._replace(keywords={"norm": NormOf(Variable(norm.source), x)}, is_product=True)

    return find


def _gating(graph: Graph, step: Step) -> Fusion | None:
    for gate, up in _pairs(step, "mul"):
        if (activation := graph.activations.get(gate)) and activation.code in GATING:
            code, x, steps = activation
            return graph.fusion(GATING[code][0], gated, (code, x, up), (*steps, step), step)
    return None


def _lone_activation(graph: Graph, step: Step) -> Fusion | None:
    if step not in graph.activations or graph.activations[step].code not in LONE_OPS:
        return None
    code, x, steps = graph.activations[step]
    return graph.fusion(LONE_OPS[code], activated, (code, x, len(steps) > 1), steps, step)


def _function(graph: Graph, step: Step) -> Fusion | None:
    op, function, args = step.name, _FUNCTIONS.get(step.function), step.args
    if step.function is TORCH_SDPA:
        layer = Variable(graph.tape.layers[step.owner])
        op, function, args = "flash_attention", attend_for, (layer, *args)
    if function is None:
        return None
    return Fusion(op, function, args, step.keywords, frozenset((step,)), (step,), step)


_PRODUCTS = (_gated_product, _activated_product, _summed_product, _joint_product, _lone_product)
TIERS: Tiers = (
    [_whole_norm, _normed_sum],
    [*map(_after_norm, _PRODUCTS)],
    *([finder] for finder in (*_PRODUCTS, _gating, _lone_activation, _function)),
)
