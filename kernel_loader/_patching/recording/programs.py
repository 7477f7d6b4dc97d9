"""Recorded layers at run time: finding the program whose facts hold, or recording another."""

import contextlib
import gc
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.parameter import is_lazy

from kernel_loader._patching.norms import TORCH_NORMS, torch_norm
from kernel_loader._patching.products import (
    LINEAR_CLASSES,
    MARK,
    Norm,
    has_own_hooks,
    stock_class,
)
from kernel_loader._patching.recording import formulas
from kernel_loader._patching.recording.fusions import Fusion, Graph
from kernel_loader._patching.recording.proxies import is_autocasting
from kernel_loader._patching.recording.record import FAILS, code_class, record
from kernel_loader._patching.recording.steps import Kind, Step, Tape, is_constant, mapped
from kernel_loader._patching.recording.writing import Guarded, Writer, guarded
from kernel_loader.extensions.core.generated import MISS
from kernel_loader.extensions.core.torch_private import has_global_hooks, jit_tracing
from kernel_loader.nn import QuantizedLinear

STOCK = object()  # in place of a result: the layer must run its own code
_MOST_FOR_A_CLASS, _MOST_FOR_A_LAYER = 256, 32
_WIDTH = 8
_Result = TypeVar("_Result")


@dataclass
class Program:
    tape: Tape
    holds: Guarded
    run: Guarded
    fusions: list[Fusion]  # those that are worth running it for
    norm: Guarded | None = None  # gives the `Norm` that the layer is
    norm_kind: Kind | None = None
    activation: int | None = None


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def sample(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


@dataclass
class _History:
    program: Program
    call: Any = None  # the arguments that led to it, if they were only tensors and constants
    recordings: int = 0  # a setting that changes at every call would cost one each time


_programs: dict[type, deque[Program]] = {}
_histories: dict[int, _History] = {}  # by id, so that copies and pickles of a layer hold nothing
_recording = threading.local()


def run_recorded(layer: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The layer's result, or STOCK. A compiler or a tracer gets the layer's own code."""
    if is_compiling() or jit_tracing() or has_global_hooks():
        return STOCK
    history = _histories.get(id(layer))
    out = MISS if history is None else history.program.run(layer, args, keywords)
    if out is MISS and (program := _program_for(layer, args, keywords)) is not None:
        out = program.run(layer, args, keywords)
    return STOCK if out is MISS else out


def usual_program(layer: Module) -> Program | None:
    """For a call like its latest, or else with a tensor of a fitting rank in each argument."""
    if (history := _histories.get(id(layer))) and history.call:
        args, keywords = mapped(history.call, lambda v: v.sample() if type(v) is _Layout else v)
        return _program_for(layer, args, keywords, is_call=False)
    try:
        forward = code_class(layer).forward
        _, *parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = max(sum(p.default is p.empty for p in named), 1)
    own = [t for t in (*layer._parameters.values(), *layer._buffers.values()) if t is not None]
    dtype = next((t.dtype for t in own if t.dtype.is_floating_point), torch.float32)
    sizes = [t.shape[-1] for t in own if not t.is_nested and not is_lazy(t) and t.dim()]
    sizes += [size for size in vars(layer).values() if type(size) is int and 1 < size < 2**20]
    width = next(iter(sizes), _WIDTH)
    program = _at_some_rank(layer, count, width, dtype)
    may_need_more = len(named) > count and named[count].default is None
    if program and program.tape.doubt == FAILS and may_need_more:  # as in `gate=None`
        other = _at_some_rank(layer, count + 1, width, dtype)
        return other if other and other.fusions else program
    return program


def _at_some_rank(layer: Module, count: int, width: int, dtype: torch.dtype) -> Program | None:
    first = None
    for rows in ((2, 3), (2,), (2, 3, 2)):
        sample = _Layout((*rows, width), dtype).sample()
        program = _program_for(layer, (sample,) * count, {}, is_call=False)
        if program is None or program.fusions:
            return program
        first = first or program
        if not any(".shape" in line for line in program.tape.facts.lines):
            break
    return first


def activation_of(layer: Any) -> int | None:
    """Which function it is, if a kernel may compute that in place of calling it."""
    if not isinstance(layer, Module) or has_own_hooks(layer) or _is_wrapped(layer):
        return None
    program = _program_for(layer, _ANY_TENSOR, {}, is_call=False)
    return program.activation if program else None


def norm_of(layer: Module, x: Any) -> Norm | None:
    """What a patched norm does to x, hooks aside."""
    if stock_class(type(layer)).forward in TORCH_NORMS:
        return torch_norm(layer, x)
    if MARK not in layer.__dict__:
        return None
    history, args = _histories.get(id(layer)), (x,)
    read = history and history.program.norm
    found: Any = read(layer, args, {}) if read else MISS
    if found is MISS and (program := _program_for(layer, args, {})) and program.norm:
        found = program.norm(layer, args, {})
    return None if found is MISS else found


def _program_for(
    layer: Module, args: tuple[Any, ...], keywords: dict[str, Any], is_call: bool = True
) -> Program | None:
    history = _histories.get(id(layer))
    known = _programs.setdefault(stock_class(type(layer)), deque(maxlen=_MOST_FOR_A_CLASS))
    likely = (*([history.program] if history else ()), *tuple(known))
    program = next((each for each in likely if each.holds(layer, args, keywords) is True), None)
    is_new = program is None
    if program is None:
        if is_call and history and history.recordings >= _MOST_FOR_A_LAYER:
            return None
        autocasts = getattr(_recording, "autocasts", False) or is_autocasting()
        program = _apart(lambda: _program(record(layer, args, keywords, _role_of, autocasts)))
        if program is None:
            return None
        known.appendleft(program)
    if is_call:
        if history is None:
            history = _histories[id(layer)] = _History(program)
            weakref.finalize(layer, _histories.pop, id(layer), None).atexit = False
        history.program, history.call = program, _layouts(args, keywords)
        history.recordings += is_new
    return program


def _layouts(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    given = (*args, *keywords.values())
    if not all(is_constant(v) or (type(v) is Tensor and not v.is_nested) for v in given):
        return None
    return mapped((args, keywords), lambda v: _Layout(v.shape, v.dtype) if type(v) is Tensor else v)


def _program(tape: Tape) -> Program:
    facts = tape.facts
    if tape.doubt:
        return Program(tape, guarded(facts, ["return True"]), _to_stock(tape), [])
    norm = formulas.norm_of(tape)
    graph = Graph(tape, norm)
    writer = Writer(graph, norm_of)
    fusions = [fusion for fusion in writer.fusions if _is_worthwhile(fusion)]
    run = guarded(facts, writer.body) if fusions else _to_stock(tape)
    program = Program(tape, guarded(facts, ["return True"]), run, fusions)
    if norm and norm.gate is None:
        eps, centered, offset, *_ = norm.formula
        program.norm_kind = Kind.LAYER_NORM if centered else Kind.RMS_NORM
        if not offset and norm.formula.widens:
            fields = writer.text((norm.weight, norm.bias, eps, centered))
            program.norm = guarded(facts, [f"return {facts.constant(Norm)}{fields}"])
    activation = graph.activations.get(tape.result) if isinstance(tape.result, Step) else None
    is_whole = activation and activation.input.kind is Kind.INPUT
    if activation and is_whole and len(activation.steps) == len(graph.steps):
        reads_input = any(f"{activation.input.source}.dtype" in line for line in facts.lines)
        program.activation = None if reads_input else activation.code
    return program


def _to_stock(tape: Tape) -> Guarded:
    return guarded(tape.facts, [f"return {tape.facts.constant(STOCK)}"])


def _is_worthwhile(fusion: Fusion) -> bool:
    """Unless it is what one child would do anyway."""
    if len(fusion.covered) == 1 and fusion.is_product:
        return False
    owners = {step.owner[:1] for step in fusion.covered}
    return len(owners) > 1 or () in owners


def _role_of(child: Module) -> Kind | None:
    kind: Any = type(child)
    stock = stock_class(kind)
    if kind.forward is QuantizedLinear.forward or stock in LINEAR_CLASSES:
        return Kind.LINEAR
    if stock.forward in TORCH_NORMS:
        return Kind.LAYER_NORM if TORCH_NORMS[stock.forward] else Kind.RMS_NORM
    if _is_wrapped(child) or not getattr(kind, "_is_recorded", True):
        return Kind.UNKNOWN
    if child._modules and MARK not in vars(child):
        return Kind.UNKNOWN
    program = usual_program(child)
    if program is None or program.tape.doubt:
        return Kind.UNKNOWN
    if formulas.may_be_norm(program.tape):
        return program.norm_kind or Kind.UNKNOWN
    return Kind.UNKNOWN if _is_block(program.tape) else None


def _is_wrapped(layer: Module) -> bool:
    """In another tool's subclass of a patched class."""
    return hasattr(stock_class(type(layer)), "_patched_class")


def _is_block(tape: Tape) -> bool:
    """With a residual of its own, it gains nothing from the steps around it."""
    sums = (step for step in tape.steps if step.name == "add")
    has_residual = any(each.kind is Kind.INPUT for step in sums for each in step.operands)
    return has_residual and any(step.is_call for step in tape.steps)


def computes_product(stock: type[Module]) -> bool:
    """Whether a subclass of `Linear` computes its product, from its weight and bias alone."""

    def is_product(has_bias: bool) -> bool:
        layer = object.__new__(stock)
        vars(layer).update(vars(torch.nn.Linear(5, 3, has_bias, device="meta")))
        return formulas.is_product(record(layer, (torch.empty(2, 5),), {}, _role_of, False))

    return bool(_apart(lambda: is_product(True) and is_product(False)))


def _apart(compute: Callable[[], _Result]) -> _Result | None:
    """On a thread of its own, which has none of the caller's modes, profilers or signals."""
    if hasattr(_recording, "autocasts"):
        return compute()
    outcome: Future[_Result] = Future()
    has_gradients, autocasts = torch.is_grad_enabled(), is_autocasting()

    def work() -> None:
        _recording.autocasts = autocasts
        try:
            with torch.set_grad_enabled(has_gradients):
                outcome.set_result(compute())
        except BaseException as error:
            outcome.set_exception(error)

    with contextlib.ExitStack() as restore:
        if gc.isenabled():  # a finalizer would pass for the layer's own code
            restore.callback(gc.enable)
            gc.disable()
        thread = threading.Thread(target=work, name="kernel-loader recording")
        try:
            thread.start()
        except RuntimeError:  # as while Python exits
            return None
        thread.join()
    return outcome.result()


_ANY_TENSOR = (Tensor(),)
