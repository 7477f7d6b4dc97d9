"""What a recorded layer's Python does out of the stand-ins' sight: globals, effects and chance."""

import dis
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from kernel_loader._patching.recording.steps import SDPA, VOCABULARY, Doubt, Facts, is_constant
from kernel_loader._patching.scope import ATTRIBUTE_READS, global_chains

_EFFECTS = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "sets a global"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "sets an attribute"),
    **dict.fromkeys(("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"), "sets an item"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a try or with block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "tests a type"),
}
_HARMLESS = {len, iter, getattr, hasattr, min, max, abs, round, sum, any, all, callable}
_TORCH_PLUMBING = ("_has_torch_function", "_get_tracing_state")
_DICTIONARY_READS = ("get", "items", "keys", "values")
_MISSING = object()


class _Reads(NamedTuple):
    effect: str | None
    chains: tuple[tuple[str, ...], ...]  # each global, with the attributes taken from it
    none_tests: frozenset[str | None]  # the parameters tested for None; None for any other value


class Watch:
    """Runs code under a profile function, which raises `Doubt` before anything has an effect."""

    def __init__(self, facts: Facts, tables: Collection[Any], may_be_none: Callable[[Any], bool]):
        self._facts, self._tables, self._may_be_none = facts, tables, may_be_none
        self._lookups = [getattr(type(table).__getitem__, "__code__", None) for table in tables]
        self._seen: set[Any] = set()
        self._kept: list[Any] = []  # a finalizer would pass for the layer's own code
        self.tests_for_none = False

    def run(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        unwatched: FrameType | None = None

        def see(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal unwatched
            if unwatched is not None:
                if event == "return" and frame is unwatched:
                    unwatched = None
                    self._kept.append(arg)
            elif event == "call" and self._is_trusted(frame):
                unwatched = frame
            elif event == "call":
                self._enter(frame)
            elif event == "c_call" and frame.f_globals is not globals():
                self._check_builtin(arg)

        self.allow(function)
        outer = sys.getprofile()
        sys.setprofile(see)
        try:
            result = function(*args, **keywords)
            if sys.getprofile() is not see:  # Python removes it when it raises
                raise Doubt("catches every exception")
            return result
        finally:
            sys.setprofile(outer)

    def allow(self, function: Any) -> None:
        """Before code gets a function to call: its closure and its defaults are state too."""
        if isinstance(function, BuiltinFunctionType | type) or function in self._seen:
            return
        if not isinstance(function, FunctionType):
            raise Doubt(f"uses a {type(function).__name__}")
        self._seen.add(function)
        if str(function.__module__).startswith("torch."):
            return
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not all(is_constant(each) or callable(each) for each in defaults):
            raise Doubt("has a default that may change")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name != "__class__":
                text = f"{self._facts.constant(cell)}.cell_contents"
                self._read(name, text, cell.cell_contents)

    def _is_trusted(self, frame: FrameType) -> bool:
        """torch's functions only hand a stand-in back to us."""
        scope = frame.f_globals
        is_ours = scope.get("__package__") == __package__
        is_torchs = scope is vars(F) or scope is vars(torch.functional)
        return is_ours or is_torchs or frame.f_code in self._lookups

    def _enter(self, frame: FrameType) -> None:
        if frame.f_globals is vars(torch.nn.modules.module):  # the call of a table's layer
            return
        effect, chains, none_tests = _reads(frame.f_code)
        if effect:
            raise Doubt(effect)
        self.tests_for_none |= None in none_tests
        if any(self._may_be_none(frame.f_locals.get(name)) for name in none_tests if name):
            raise Doubt("tests what a layer returns")
        for chain in chains:
            self._read_global(frame.f_globals, *chain)

    def _read_global(self, scope: dict[str, Any], name: str, *attributes: str) -> None:
        if name not in scope:
            return
        value, text = scope[name], f"{self._facts.constant(scope)}[{name!r}]"
        is_fixed = _is_fixed(value) and SDPA not in attributes  # others replace that one
        for attribute in attributes:
            if is_constant(value) or isinstance(value, dict | list | set | torch.Tensor):
                break
            found = inspect.getattr_static(value, attribute, _MISSING)
            if found is _MISSING and isinstance(value, ModuleType):
                return  # in a branch for another version or device
            if isinstance(found, FunctionType) and not isinstance(value, ModuleType | type):
                if not _is_logger(value):
                    raise Doubt(f"uses the global {name}")
                return
            value, text = found, f"{text}.{attribute}"
        self._read(name, None if is_fixed and callable(value) else text, value, is_fixed)

    def _read(self, name: str, text: str | None, value: Any, is_fixed: bool = False) -> None:
        if is_constant(value):
            if text and not (is_fixed and isinstance(value, float | torch.dtype)):
                self._facts.equal(text, value)
            return
        if isinstance(value, FunctionType | BuiltinFunctionType | type):
            self.allow(value)
        elif not (_is_fixed(value) or any(value is table for table in self._tables)):
            raise Doubt(f"uses {name}, which may change")
        if text:
            self._facts.same(text, value)

    def _check_builtin(self, function: Any) -> None:
        name, module = function.__name__, str(function.__module__)
        if function is torch.is_grad_enabled:
            self._facts.equal(f"{self._facts.constant(function)}()", torch.is_grad_enabled())
        elif not (
            is_pure(function)
            or (module.startswith("torch") and name.startswith(_TORCH_PLUMBING))
            or (isinstance(function.__self__, dict) and name in _DICTIONARY_READS)
        ):
            raise Doubt(f"calls {name}")


def is_pure(builtin: Any) -> bool:
    package = str(builtin.__module__).partition(".")[0]
    is_recorded = package == "torch" and builtin.__name__ in VOCABULARY
    return is_recorded or package == "math" or builtin in _HARMLESS


def unpacked_count(frame: FrameType) -> int | None:
    """The n of `a, b, c = value`, if that is what the frame is doing."""
    step = next(s for s in reversed(_instructions(frame.f_code)) if s.offset <= frame.f_lasti)
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None


def _is_fixed(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("torch", "math")


def _is_logger(value: Any) -> bool:
    """A branch that does log is refused when it gets there."""
    return isinstance(value, logging.Logger)


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> _Reads:
    """Of every branch, since a profile function sees only calls. This can only veto a layer."""
    steps = _instructions(code)
    effects = [_EFFECTS[step.opname] for step in steps if step.opname in _EFFECTS]
    stored = {n for s in steps if s.opname.startswith("STORE") for n in _names(s)}
    if stored.intersection(code.co_freevars):
        effects.append("sets a variable of its closure")
    chains, none_tests = [*global_chains(steps)], set[str | None]()
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME" and not step.argval.startswith(("torch", "math")):
            effects.append(f"imports {step.argval}")
        is_test = step.opname == "IS_OP"
        if is_test and steps[place - 1].opname != "LOAD_CONST":
            if steps[place - 1].opname not in (*ATTRIBUTE_READS, "LOAD_GLOBAL"):
                effects.append("compares identities")  # one tensor may have two stand-ins
        elif is_test or step.opname.endswith("_NONE"):
            tested = steps[place - 1 - is_test]
            name = _names(tested)[-1] if tested.opname.startswith("LOAD_FAST") else None
            if tested.opname != "LOAD_ATTR":
                none_tests.add(None if name in stored else name)
    if "__class__" in code.co_names or any(chain[0] == "type" for chain in chains):
        effects.append("tests a type")
    return _Reads(next(iter(effects), None), tuple(dict.fromkeys(chains)), frozenset(none_tests))


def _names(step: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may name two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
