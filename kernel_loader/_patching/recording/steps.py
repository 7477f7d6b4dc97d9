"""A recording: the steps that a layer took, and the facts that its code read on the way."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernel_loader.extensions.core.generated import Constants

# The steps that may be recorded, by name. None of them has an effect but its result.
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "pow", "square", "sigmoid", "silu"})
ARITHMETIC |= {"multiply", "divide", "subtract", "true_divide", "reciprocal"}
ELEMENTWISE = ARITHMETIC | {"tanh", "erf", "exp", "gelu"}
CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
REDUCTIONS = frozenset({"mean", "sum", "var", "std", "norm", "linalg_vector_norm"})
WHOLE_NORMS = frozenset({"layer_norm", "rms_norm"})
RESHAPES = frozenset({"contiguous", "clone", "view", "view_as", "reshape", "reshape_as"})
RESHAPES |= {"flatten", "unflatten", "unsqueeze", "expand_as"}
# These have no thresholds, so two formulas of them that agree on a sample agree everywhere.
SMOOTH = ARITHMETIC | CASTS | REDUCTIONS | WHOLE_NORMS | RESHAPES | {"sqrt", "rsqrt"}
SDPA = "scaled_dot_product_attention"
VOCABULARY = SMOOTH | ELEMENTWISE | {"relu", "dropout", "linear", "matmul", SDPA, "cat", "stack"}
VOCABULARY |= {"t", "transpose", "permute", "split", "chunk", "unbind", "expand"}
VOCABULARY |= {"repeat_interleave"}

_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.memory_format, enum.Enum)


class Doubt(BaseException):
    """Why a layer must run its own code. No `except Exception` in that code can catch it."""


class Kind(enum.Enum):
    INPUT = enum.auto()  # a tensor that the caller passed
    OWN = enum.auto()  # a tensor that a layer holds
    RESULT = enum.auto()  # of a function or method
    SIZE = enum.auto()  # a shape, or a number computed from one
    OBJECT = enum.auto()  # any other argument
    LINEAR = enum.auto()  # the call of a linear layer,
    RMS_NORM = enum.auto()  # of a norm,
    LAYER_NORM = enum.auto()
    UNKNOWN = enum.auto()  # or of a layer that may do anything


NORMS = (Kind.RMS_NORM, Kind.LAYER_NORM)


@dataclass(eq=False)
class Step:
    kind: Kind
    name: str = ""
    function: Any = None  # None for a method of the first argument
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the variable that holds an argument, a tensor or the called layer
    owner: tuple[str, ...] = ()  # the path to the layer whose code took this step
    like: Any = None  # the dtype and shape of an INPUT or an OWN
    is_direct: bool = False  # whether the layer's `forward` is all that its call would run

    @property
    def is_given(self) -> bool:
        return self.kind in (Kind.INPUT, Kind.OWN, Kind.OBJECT)

    @property
    def is_call(self) -> bool:
        return self.kind in (Kind.LINEAR, *NORMS, Kind.UNKNOWN)

    @property
    def operands(self) -> list["Step"]:
        return [leaf for leaf in leaves((self.args, self.keywords)) if isinstance(leaf, Step)]

    def ancestry(self) -> set["Step"]:
        found, waiting = {self}, [self]
        while waiting:
            fresh = {*waiting.pop().operands} - found
            found |= fresh
            waiting += fresh
        return found


class Facts:
    """Lines of Python that return MISS unless a call is like the recorded one."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants = Constants()
        self.constant = self.constants.name
        self.has_settings = False  # whether the code read a number, a flag, a dtype or a size
        self._variables: dict[str, str] = {}

    def variable(self, text: str) -> str:
        if text not in self._variables:
            self._variables[text] = f"m{len(self._variables)}"
            self.lines[f"{self._variables[text]} = {text}"] = None
        return self._variables[text]

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return MISS"] = None

    def same(self, text: str, value: Any) -> None:
        self.require(f"{text} is {self.constant(value)}")

    def equal(self, text: str, value: Any) -> None:
        self.has_settings |= value is not None
        if value is None or isinstance(value, bool | torch.dtype):
            self.same(text, value)
        else:
            known, kind = self.constant(value), self.constant(type(value))
            self.require(f"(v := {text}) is {known} or type(v) is {kind} and v == {known}")


@dataclass
class Tape:
    facts: Facts = field(default_factory=Facts)
    steps: list[Step] = field(default_factory=list)
    result: Any = None
    doubt: str | None = None
    layers: dict[tuple[str, ...], str] = field(default_factory=dict)  # variables, by path


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _SCALARS)


def leaves(nest: Any) -> Iterator[Any]:
    found: list[Any] = []
    mapped(nest, found.append)
    return iter(found)


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    if type(nest) in (tuple, list):
        return type(nest)(mapped(each, change) for each in nest)
    if type(nest) is dict:
        return {key: mapped(each, change) for key, each in nest.items()}
    if type(nest) is slice:
        return slice(*mapped((nest.start, nest.stop, nest.step), change))
    return change(nest)


def evaluated(
    steps: Iterable[Step], given: Mapping[Step, Any], exact: bool = False
) -> dict[Step, Any]:
    """The value of each step. With `exact`, casts do nothing, so that float64 stays float64."""
    values = dict(given)
    for step in (step for step in steps if step not in given):
        args, keywords = mapped(
            (step.args, step.keywords), lambda v: values[v] if isinstance(v, Step) else v
        )
        if exact:
            keywords.pop("dtype", None)
        if exact and step.name in CASTS:
            values[step] = args[0]
        elif step.function is None:
            values[step] = getattr(args[0], step.name)(*args[1:], **keywords)
        else:
            values[step] = step.function(*args, **keywords)
    return values


def sample_shape(step: Step, variant: int) -> tuple[int, ...]:
    """An input's rank and last size, and few rows. The two variants share no other size."""
    _, shape = step.like
    if step.kind is Kind.OWN or not shape:
        return tuple(shape)
    return (*[2 + (place + variant) % 3 for place in range(len(shape) - 1)], shape[-1])


def require_layout(facts: Facts, step: Step) -> None:
    """All that `sample_shape` keeps, and the dtype."""
    dtype, shape = step.like
    facts.equal(f"{step.source}.dtype", dtype)
    if step.kind is Kind.OWN or not shape:
        facts.require(f"{step.source}.shape == {tuple(shape)}")
    else:
        facts.require(f"len(v := {step.source}.shape) == {len(shape)} and v[-1] == {shape[-1]}")
