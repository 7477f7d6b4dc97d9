"""A tape as Python: its facts, then each fused call, with the steps to take if that declines."""

import keyword
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from kernel_loader._patching.products import is_plain_inference
from kernel_loader._patching.recording.fusions import (
    TIERS,
    Fusion,
    Graph,
    NormOf,
    Tiers,
    Variable,
    fusions_in,
)
from kernel_loader._patching.recording.steps import Facts, Kind, Step, leaves
from kernel_loader.extensions.core.generated import define

Guarded = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def guarded(facts: Facts, body: Sequence[str]) -> Guarded:
    """A function of a layer, its arguments and keywords, that gives MISS unless the facts hold."""
    lines = ["try:", *_indented(facts.lines), "except Exception: return MISS", *body]
    return define("recorded", "self, args, keywords", lines, **facts.constants)


class Writer:
    """`fusions` gathers all that the text may run."""

    def __init__(self, graph: Graph, norm_of: Callable[[Any, Any], Any]) -> None:
        self._graph, self._constant = graph, graph.tape.facts.constant
        self._norm_of = norm_of
        self.fusions: list[Fusion] = []
        self.body = [*self._lines(graph.steps, TIERS, graph.result.operands)]
        self.body.append(f"return {self.text(graph.tape.result)}")
        if any(fusion.is_product for fusion in self.fusions):
            first = next((step for step in graph.tape.steps if step.kind is Kind.INPUT), None)
            test = f"{self._constant(is_plain_inference)}({self.text(first)})"
            self.body.insert(0, f"inference = {test}")

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is Step:
            return str(value.source) if value.is_given else f"s{self._graph.order[value]}"
        if kind is Variable:
            return str(value.name)
        if kind is NormOf:
            return f"{self._constant(self._norm_of)}({self._arguments(value, {})})"
        if kind is tuple or kind is list:
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            pairs = (f"{self._constant(key)}: {self.text(each)}" for key, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is slice:
            return f"slice{self.text((value.start, value.stop, value.step))}"
        return self._constant(value)

    def _lines(self, steps: Sequence[Step], tiers: Tiers, kept: Collection[Step]) -> Iterator[str]:
        """A result that is not `kept` is freed after its last use, as in the layer's own code."""
        fusions = {each[0].place: each for each in fusions_in(self._graph, steps, tiers)}
        covered = {step for fusion, _ in fusions.values() for step in fusion.covered}
        turns = [step for step in steps if step in fusions or step not in covered]
        last_turns: dict[Step, Step] = {}
        for turn in turns:
            fusion = fusions[turn][0] if turn in fusions else None
            parts = fusion.covered if fusion else (turn,)
            read = leaves([fusion and fusion.args, *(part.operands for part in parts)])
            last_turns |= {each: turn for each in read if type(each) is Step and each in last_turns}
            last_turns |= dict.fromkeys(fusion.outputs if fusion else parts, turn)
        for turn in turns:
            if turn in fusions:
                yield from self._fused(*fusions[turn])
            else:
                yield f"{self.text(turn)} = {self._call(turn)}"
            if spent := [s for s, last in last_turns.items() if last is turn and s not in kept]:
                yield f"del {', '.join(map(self.text, spent))}"

    def _fused(self, fusion: Fusion, tiers: Tiers) -> Iterator[str]:
        self.fusions.append(fusion)
        call = f"{self._constant(fusion.function)}({self._arguments(fusion.args, fusion.keywords)})"
        targets = ", ".join(map(self.text, fusion.outputs))
        if fusion.is_product:
            conditions = [
                "inference",
                f"type({self.text(fusion.args[0])}) is {self._constant(Tensor)}",
            ]
            if norm := fusion.keywords.get("norm"):
                conditions.append(f"(norm := {self.text(norm)})")
                arguments = self._arguments(fusion.args, {"norm": Variable("norm")})
                call = f"{self._constant(fusion.function)}({arguments})"
            yield f"if {' and '.join(conditions)} and (v := {call}) is not None:"
            yield f"    {targets}, = v; del v"
        else:
            yield f"if (v := {call}) is not None:"
            yield f"    {targets} = v; del v"
        yield "else:"
        own = [step for step in self._graph.steps if step in fusion.covered]
        yield from _indented(self._lines(own, tiers, fusion.outputs))

    def _call(self, step: Step) -> str:
        if step.is_call:
            entry = ".forward" if step.is_direct else ""
            return f"{step.source}{entry}({self._arguments(step.args, step.keywords)})"
        if step.function is None:
            arguments = self._arguments(step.args[1:], step.keywords)
            return f"{self.text(step.args[0])}.{step.name}({arguments})"
        return f"{self._constant(step.function)}({self._arguments(step.args, step.keywords)})"

    def _arguments(self, args: Sequence[Any], keywords: dict[str, Any]) -> str:
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in keywords):
            named = [f"{name}={self.text(value)}" for name, value in keywords.items()]
        else:
            named = [f"**{self.text(keywords)}"]
        return ", ".join([*map(self.text, args), *named])


def _indented(lines: Any) -> Iterator[str]:
    return (f"    {line}" for line in lines)
