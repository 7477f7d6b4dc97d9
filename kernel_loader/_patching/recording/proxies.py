"""What stands for a tensor while a layer is recorded. It has no values, and its rows no number."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from kernel_loader._patching.recording.steps import (
    NORMS,
    SMOOTH,
    VOCABULARY,
    Doubt,
    Kind,
    Step,
    Tape,
    evaluated,
    is_constant,
    mapped,
    require_layout,
    sample_shape,
)
from kernel_loader._patching.recording.watch import unpacked_count

_MOST_STEPS = 400
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_OPERATORS |= {"matmul": "matmul", "floordiv": "floordiv", "mod": "mod"}
_READS = ["bool", "int", "float", "index", "len", "hash", "str", "repr", "format", "contains"]
_READS += ["eq", "ne", "lt", "le", "gt", "ge", "array"]


class Tracer:
    """Appends to a tape what is done to its proxies."""

    def __init__(self, tape: Tape, autocasts: bool) -> None:
        self.tape, self._autocasts = tape, autocasts
        self.owner: tuple[str, ...] = ()

    def add(self, step: Step) -> "Proxy":
        if len(self.tape.steps) >= _MOST_STEPS:
            raise Doubt("is long")
        step.args, step.keywords = unwrapped((step.args, step.keywords))
        step.owner = self.owner
        self.tape.steps.append(step)
        return Proxy(self, step)

    def call(self, name: str, function: Any, args: tuple[Any, ...], keywords: Any) -> "Proxy":
        if "out" in keywords:
            raise Doubt("writes in place")
        step = Step(Kind.RESULT, name, function, args, dict(keywords))
        proxy = self.add(step)
        if all(operand.kind is Kind.SIZE for operand in step.operands):
            step.kind = Kind.SIZE
        return proxy

    def dtype(self, step: Step) -> torch.dtype:
        if step.like is not None:
            self.tape.facts.equal(f"{step.source}.dtype", dtype := step.like[0])
            return dtype  # type: ignore[no-any-return]
        examples = self._examples(step)
        self.tape.facts.same(f"{self.tape.facts.constant(is_autocasting)}()", self._autocasts)
        if examples is None or self._autocasts:
            raise Doubt("depends on the dtype of a result")
        return examples[0].dtype

    def shape(self, step: Step) -> Any:
        """Sizes that follow from the facts are numbers. Nothing can branch on the others."""
        while step.kind in NORMS:
            step = step.args[0]
        examples = self._examples(step)
        whole = self.add(Step(Kind.SIZE, "size", None, (Proxy(self, step),)))
        if examples is None:
            return whole
        pairs = enumerate(zip(examples[0].shape, examples[1].shape, strict=True))
        shape = _Shape(size if size == other else whole[place] for place, (size, other) in pairs)
        shape.whole = whole
        return shape

    def _examples(self, last: Step) -> list[torch.Tensor] | None:
        ancestry = last.ancestry()
        steps = [step for step in self.tape.steps if step in ancestry]
        given = [step for step in steps if step.like is not None]
        if not all(s.like is not None or s.kind is Kind.SIZE or s.name in SMOOTH for s in steps):
            return None
        for step in given:
            require_layout(self.tape.facts, step)
        if last.like is not None:
            return [torch.empty(sample_shape(last, v), device="meta") for v in (0, 1)]
        samples = (
            {step: torch.ones(sample_shape(step, v), dtype=step.like[0]) for step in given}
            for v in (0, 1)
        )
        return [evaluated(steps, sample)[last] for sample in samples]


class _Shape(tuple[Any, ...]):
    whole: "Proxy"  # what it is if handed on


class Proxy:
    __slots__ = ("_step", "_tracer")

    def __init__(self, tracer: Tracer, step: Step) -> None:
        self._tracer, self._step = tracer, step

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name not in VOCABULARY:
            raise Doubt(f"calls {name}")
        if name == "dropout" and _is_idle(keywords.get("p"), keywords.get("training")):
            return args[0]
        found: list[Any] = []
        mapped((args, keywords), found.append)
        tracer = next(each._tracer for each in found if isinstance(each, Proxy))
        return tracer.call(name, function, args, keywords)

    def __getattr__(self, name: str) -> Any:
        tracer, step = self._tracer, self._step
        if step.kind in (Kind.OBJECT, Kind.SIZE):
            raise Doubt(f"uses the {name} of an argument")
        if name in ("shape", "dtype"):
            return getattr(tracer, name)(step)
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        if name in ("ndim", "dim"):
            rank = len(self.shape)
            return rank if name == "ndim" else lambda: rank
        if name in ("T", "mT"):
            return tracer.call("t", getattr, (self, name), {})
        if name not in VOCABULARY:
            raise Doubt(f"uses a tensor's {name}")
        return lambda *args, **keywords: tracer.call(name, None, (self, *args), keywords)

    def __getitem__(self, index: Any) -> "Proxy":
        return self._tracer.call("getitem", operator.getitem, (self, index), {})

    def __neg__(self) -> "Proxy":
        return self._tracer.call("neg", operator.neg, (self,), {})

    def __iter__(self) -> Iterator["Proxy"]:
        if (count := unpacked_count(sys._getframe(1))) is None:
            raise Doubt("loops over a result")
        whole = self._tracer.call("unpacked", unpacked, (self, count), {})
        return iter([whole[place] for place in range(count)])


def unwrapped(nest: Any) -> Any:
    """With steps in place of proxies."""

    def step_of(value: Any) -> Any:
        value = value.whole if type(value) is _Shape else value
        if type(value) is Proxy:
            return value._step
        if not (is_constant(value) or value is ...):
            raise Doubt("hands on an object")
        return value

    return mapped(nest, step_of)


def unpacked(value: Any, count: int) -> tuple[Any, ...]:
    if len(value := tuple(value)) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(value)}")
    return value  # type: ignore[no-any-return]


def is_autocasting() -> bool:
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps", "privateuseone")))


def _is_idle(p: Any, training: Any) -> bool:
    return type(p) in (int, float) and 0 <= p <= 1 and (training is False or p == 0)


def _binary(name: str, function: Any, is_reversed: bool) -> Callable[..., Proxy]:
    def method(self: Proxy, other: Any) -> Proxy:
        return self._tracer.call(
            name, function, (other, self) if is_reversed else (self, other), {}
        )

    return method


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise Doubt(reason)

    return method


for _word, _name in _OPERATORS.items():
    setattr(Proxy, f"__{_word}__", _binary(_name, getattr(operator, _word), False))
    setattr(Proxy, f"__r{_word}__", _binary(_name, getattr(operator, _word), True))
    setattr(Proxy, f"__i{_word}__", _refusing("writes in place"))
for _word in _READS:
    setattr(Proxy, f"__{_word}__", _refusing("depends on a size or a value"))
