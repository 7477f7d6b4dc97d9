"""Recording one call of a layer. The layer itself is only read: its code gets a stand-in."""

import functools
import inspect
import keyword
import operator
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from kernel_loader._patching.libraries import rules_of_class
from kernel_loader._patching.products import MARK, has_own_hooks, stock_class
from kernel_loader._patching.recording.proxies import Proxy, Tracer, unwrapped
from kernel_loader._patching.recording.steps import NORMS, Doubt, Kind, Step, Tape, is_constant
from kernel_loader._patching.recording.watch import Watch, is_pure

# How a child is called, or None to record its code in place.
RoleOf = Callable[[Module], Kind | None]
Path = tuple[str, ...]

FAILS = "does not run on a stand-in"
_STORES = ("_parameters", "_buffers", "_modules")
_MISSING = object()


def record(
    layer: Module, args: tuple[Any, ...], keywords: dict[str, Any], role_of: RoleOf, autocasts: bool
) -> Tape:
    """The tape's facts are about the variables `self`, `args` and `keywords`."""
    recorder = _Recorder(layer, role_of, autocasts)
    try:
        recorder.run(layer, args, keywords)
    except Doubt as doubt:
        recorder.tape.doubt = str(doubt)
    except Exception:
        recorder.tape.doubt = FAILS
    return recorder.tape


class _Recorder:
    def __init__(self, layer: Module, role_of: RoleOf, autocasts: bool) -> None:
        self.tape, self._role_of = Tape(), role_of
        self._facts, self._tracer = self.tape.facts, Tracer(self.tape, autocasts)
        self._rules = rules_of_class(type(layer))
        tables = [table for rules in self._rules for table in rules.constant_tables()]
        self._watch = Watch(self._facts, tables, _may_be_none)

    def run(self, layer: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        facts, stock = self._facts, code_class(layer)
        if stock_class(type(layer)) is not stock:
            facts.same("type(self)", type(layer))
        facts.require(f"len(args) == {len(args)}")
        names = facts.constant(tuple(keywords))
        facts.require(f"tuple(keywords) == {names}" if keywords else "not keywords")
        args = tuple(self._argument(f"args[{place}]", each) for place, each in enumerate(args))
        keywords = {n: self._argument(f"keywords[{n!r}]", each) for n, each in keywords.items()}
        if not any(step.kind is Kind.INPUT for step in self.tape.steps):
            raise Doubt("is given no tensor")  # as by torch.fx, which must see each layer
        forward = self._forward(stock)
        for rules in self._rules:
            if (bare := rules.unwrapped(stock)) and bare[1].isdisjoint(keywords):
                forward = bare[0]
        stand_in = self._stand_in(layer, "self", ())
        self.tape.result = unwrapped(self._watch.run(forward, stand_in, *args, **keywords))
        self._check_steps()

    def _argument(self, text: str, value: Any) -> Any:
        if value is None or isinstance(value, bool | str):
            self._facts.equal(text, value)
            return value
        source = self._facts.variable(text)
        self._facts.same(f"type({source})", type(value))
        if not isinstance(value, Tensor):
            return self._tracer.add(Step(Kind.OBJECT, source=source))
        if type(value) is not Tensor and type(value) is not torch.nn.Parameter:
            raise Doubt("is given a subclass of Tensor")
        self._facts.same(f"{source}.is_nested", value.is_nested)
        if value.is_nested:
            raise Doubt("is given a nested tensor")
        return self._tracer.add(Step(Kind.INPUT, source=source, like=(value.dtype, value.shape)))

    def _forward(self, stock: Any) -> Any:
        """`super().forward` is looked up on the real classes."""
        names = getattr(getattr(stock.forward, "__code__", None), "co_names", ())
        for kind in stock.__mro__[: None if "super" in names else 1]:
            if hasattr(kind, "forward"):
                self._facts.same(f"{self._facts.constant(kind)}.forward", kind.forward)
        return stock.forward

    def _check_steps(self) -> None:
        steps = self.tape.steps
        if self._watch.tests_for_none and any(map(_is_unsure, steps)):
            raise Doubt("tests what a layer returns")
        for step in (step for step in steps if step.keywords.get("inplace") and not step.is_call):
            users = [user for user in steps if step.args[0] in user.operands]
            is_returned = step.args[0] in Step(Kind.RESULT, args=(self.tape.result,)).operands
            if step.args[0].kind is not Kind.LINEAR or users != [step] or is_returned:
                raise Doubt("writes in place")

    def _stand_in(self, real: Any, source: str, path: Path) -> Any:
        if isinstance(real, Module):
            self.tape.layers[path] = source
        stand_in = _StandIn()
        object.__setattr__(stand_in, "held", (self, real, source, path))
        return stand_in

    def attribute(self, stand_in: Any, name: str) -> Any:
        _, real, source, path = _held(stand_in)
        if name == "__class__":  # for `super()`
            return code_class(real)
        found, spelled = inspect.getattr_static(real, name, _MISSING), f"{source}.{name}"
        if not name.isidentifier() or keyword.iskeyword(name):
            spelled = f"getattr({source}, {name!r})"
        if isinstance(real, Module) and found is _MISSING:
            for store in (store for store in _STORES if name in vars(real)[store]):
                text, value = f"{source}.{store}[{name!r}]", vars(real)[store][name]
                return self._value(stand_in, text, value, (*path, name))
        is_computed = isinstance(real, Module) and isinstance(found, property)
        if is_computed and "parametrizations" in real._modules:  # each read may give another
            raise Doubt("has a parametrization")
        if (value := getattr(real, name, _MISSING)) is _MISSING:
            self._facts.has_settings = True
            self._facts.require(f"not hasattr({source}, {name!r})")
            raise AttributeError(name)
        if is_computed and not is_constant(value):
            raise Doubt(f"computes its {name}")
        return self._value(stand_in, spelled, value, (*path, name))

    def _value(self, holder: Any, text: str, value: Any, path: Path) -> Any:
        facts = self._facts
        if is_constant(value):
            facts.equal(text, value)
            return value
        source = facts.variable(text)
        if isinstance(value, Tensor):
            facts.require(f"{source} is not None")
            known = next((step for step in self.tape.steps if step.source == source), None)
            if known is not None:
                return Proxy(self._tracer, known)
            return self._tracer.add(Step(Kind.OWN, source=source, like=(value.dtype, value.shape)))
        facts.same(f"type({source})", type(value))
        if isinstance(value, MethodType):
            if value.__self__ is _held(holder)[1]:
                facts.require(f"{source}.__self__ is {_held(holder)[2]}")
            else:
                owner = f"{source}.__self__"
                holder = self._value(holder, owner, value.__self__, (*path, "__self__"))
            return MethodType(self._function(f"{source}.__func__", value.__func__), holder)
        if type(value) is functools.partial:
            settings = value.args, dict(value.keywords)
            if not is_constant((*value.args, *value.keywords.values())):
                raise Doubt("uses a partial")
            facts.require(f"({source}.args, {source}.keywords) == {facts.constant(settings)}")
            self._function(f"{source}.func", value.func)
            return value
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return self._function(source, value)
        if not isinstance(value, Module) and (callable(value) or not hasattr(value, "__dict__")):
            raise Doubt(f"uses its {path[-1]}, which may change")
        return self._stand_in(value, source, path)

    def _function(self, text: str, function: Any) -> Any:
        self._facts.same(text, function)
        if isinstance(function, BuiltinFunctionType) and not is_pure(function):
            raise Doubt(f"calls {function.__name__}")
        self._watch.allow(function)
        return function

    def children(self, stand_in: Any) -> dict[str, Any]:
        _, real, source, path = _held(stand_in)
        if not any(_behaves_as(real, kind) for kind in (Sequential, ModuleList, ModuleDict)):
            raise Doubt("looks into an object")
        self._facts.require(f"tuple({source}._modules) == {tuple(real._modules)!r}")
        return {
            name: self._value(stand_in, f"{source}._modules[{name!r}]", child, (*path, name))
            for name, child in real._modules.items()
        }

    def call(self, stand_in: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _, child, source, _ = _held(stand_in)
        role = self._role_of(child)
        is_usual = len(args) == 1 and not keywords and type(args[0]) is Proxy
        if role is Kind.LINEAR and is_usual:  # a product looks for hooks by itself
            return self._tracer.add(Step(role, args=args, source=source))
        is_hooked = has_own_hooks(child)
        self._facts.same(f"{self._facts.constant(has_own_hooks)}({source})", is_hooked)
        is_hooked |= stock_class(type(child)).__call__ is not Module.__call__
        is_open = role is None and not is_hooked
        if is_open and (result := self._in_place(stand_in, args, keywords)) is not _MISSING:
            return result
        kind = role if role in NORMS and is_usual and not is_hooked else Kind.UNKNOWN
        step = Step(kind, args=args, keywords=keywords, source=source, is_direct=not is_hooked)
        return self._tracer.add(step)

    def _in_place(self, stand_in: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _, child, source, path = _held(stand_in)
        tracer, count, tested = self._tracer, len(self.tape.steps), self._watch.tests_for_none
        if MARK in vars(child):
            self._facts.require(f"{MARK!r} in {source}.__dict__")
        outer, tracer.owner = tracer.owner, path
        try:
            return self._watch.run(self._forward(code_class(child)), stand_in, *args, **keywords)
        except (Doubt, Exception):
            del self.tape.steps[count:]
            self._watch.tests_for_none = tested
            return _MISSING
        finally:
            tracer.owner = outer


class _StandIn:
    """For a layer, or for an object of settings that it holds."""

    __slots__ = ("held",)

    def __getattribute__(self, name: str) -> Any:
        return _held(self)[0].attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Doubt("sets an attribute")

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return _held(self)[0].call(self, args, keywords)

    def __eq__(self, other: object) -> bool:
        raise Doubt("compares objects")

    def __bool__(self) -> bool:
        kind = type(_held(self)[1])
        return not (hasattr(kind, "__len__") or hasattr(kind, "__bool__")) or len(self) > 0

    def __len__(self) -> int:
        return len(_held(self)[0].children(self))

    def __iter__(self) -> Iterator[Any]:
        children = _held(self)[0].children(self)
        return iter(children if isinstance(_held(self)[1], ModuleDict) else children.values())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(_held(self)[1], ModuleDict):
            return _held(self)[0].children(self)[key]
        return [*self][operator.index(key)]


def _held(stand_in: Any) -> tuple[_Recorder, Any, str, Path]:
    held: tuple[_Recorder, Any, str, Path] = object.__getattribute__(stand_in, "held")
    return held


def code_class(real: Any) -> Any:
    """The class whose `forward` the patch stands for, even under another tool's subclass."""
    return getattr(type(real), "_stock_class", type(real))


def _behaves_as(real: Any, kind: type) -> bool:
    names = ("__iter__", "__len__", "__getitem__")
    return all(getattr(type(real), name, None) is getattr(kind, name) for name in names)


def _is_unsure(step: Step) -> bool:
    """Whether it may be None, or anything else, in a later call."""
    if step.name in ("getitem", "unpacked"):
        return step.args[0].kind is Kind.OBJECT or _is_unsure(step.args[0])
    return step.kind is Kind.UNKNOWN


def _may_be_none(value: Any) -> bool:
    return type(value) is Proxy and _is_unsure(value._step)
