"""Watching one pass, and writing down each operator of torch's and each native kernel of ours."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter

from kernel_loader._replay.arguments import CONSTANT_TYPES, Pass
from kernel_loader._replay.host_reads import HostReads
from kernel_loader._replay.tape import (
    HELD,
    INPUT,
    MADE,
    Buffer,
    Constant,
    NativeStep,
    NotReplayableError,
    Step,
    Tape,
    TorchStep,
    View,
)
from kernel_loader.extensions.core.torch_private import (
    UncompiledDispatchMode,
    call_composite,
    has_storage,
    is_composite,
    schema_of,
    tree_flatten,
    without_dispatch_modes,
    without_function_modes,
)
from kernel_loader.extensions.core.waiting import is_host, recording_for_a_graph
from kernel_loader.extensions.runtime.native import listening
from kernel_loader.extensions.runtime.operators import native_launch

_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNSUPPORTED = {"_conj", "_neg_view", "set_", "resize_", "resize_as_"}
_MOST_STEPS = 1 << 15
_LARGEST_CONSTANT = 1 << 16


class _Facts(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    is_random: bool
    is_view: bool
    is_composite: bool


class Recorder(UncompiledDispatchMode):
    def __init__(self, given: Pass, held: Sequence[Tensor]) -> None:
        """A rehearsal stops at the first obstacle."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[Buffer] = []
        self._steps: list[Step] = []
        # By storage: its buffer, and where that starts. A weak reference keeps the key unique.
        self._known: dict[StorageWeakRef, tuple[int, int]] = {}
        self._given: dict[StorageWeakRef, tuple[str, int, Tensor]] = {}
        self._states, self._rehearses = given.states, bool(given.rehearse)
        self._device, self._is_for_a_graph = given.device, not is_host(given.device)
        self._marking = contextlib.ExitStack()
        self._obstacle: NotReplayableError | None = None
        self._launch: tuple[int, set[int]] | None = None  # its first buffer, and what it writes
        for place, tensor in enumerate(held):
            self._given.setdefault(_storage(tensor), (HELD, place, tensor))
        for place, tensor in enumerate(given.tensors):
            if self._given.setdefault(_storage(tensor), (INPUT, place, tensor))[2] is not tensor:
                raise NotReplayableError("an input shares its memory with another tensor")

    def run(self, call: Callable[[], Any]) -> Any:
        with self._marking, listening(self._on_native), HostReads(self), self:
            self._marking.enter_context(recording_for_a_graph(self._is_for_a_graph))
            return call()

    @property
    def has_changed_nothing(self) -> bool:
        """In a pass with no state, any other write is an obstacle, as is a random number."""
        return self._obstacle is None

    def tape(self, result: Any) -> Tape:
        """Raises `NotReplayableError`."""
        if self._obstacle:
            raise self._obstacle
        leaves, structure = tree_flatten(result)
        for leaf in leaves:
            if not isinstance(leaf, Tensor) and type(leaf) not in CONSTANT_TYPES:
                raise NotReplayableError(f"it returns a {type(leaf).__name__}")
        outputs = self._mapped(leaves, returned := list[int]())
        if any(self._buffers[buffer].kind == HELD for buffer in returned):
            raise NotReplayableError("it returns one of its own tensors")
        return Tape(self._buffers, self._steps, outputs, structure)

    def count(self) -> int:
        return len(self._steps)

    def refuse(self, reason: str) -> None:
        self._obstacle = self._obstacle or NotReplayableError(reason)
        if self._rehearses:
            raise self._obstacle
        self._marking.close()  # the rest of the call may wait

    def note_read(self, function: Any, args: Any, kwargs: Any, value: Any) -> None:
        """Of a value that reached Python past the dispatcher."""
        with without_dispatch_modes():
            self._safely(self._add, function, args, kwargs, value, [], True)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, facts = kwargs or {}, _facts_of(func, self._device.type)
        if self._obstacle or facts.is_view:
            return func(*args, **kwargs)
        if facts.is_composite:  # inference mode leaves these whole
            with self:
                return call_composite(func, args, kwargs)
        written: list[int] = []
        if facts.name == "lift_fresh":
            self._safely(self._add_constant, args[0])
            return func(*args)
        self._safely(self._before, facts, args, kwargs, written)
        may_be_native = func.namespace == "kernel_loader" and not self._is_for_a_graph
        if may_be_native and (launch := native_launch(func, args[-1])):
            self._launch = len(self._buffers), {*written}
            try:
                with self:
                    return launch(*args)
            finally:
                self._launch = None
        result = func(*args, **kwargs)
        if facts.name in _ALLOCATING:
            self._safely(self._new_buffer, result)
        else:
            self._safely(self._add, func, args, kwargs, result, written, func.namespace != "aten")
        return result

    def _safely(self, note: Callable[..., Any], *args: Any) -> None:
        """An obstacle ends the recording, but not the user's call."""
        if self._obstacle is None:
            try:
                note(*args)
            except NotReplayableError as error:
                self.refuse(str(error))

    def _before(self, facts: _Facts, args: Any, kwargs: Any, written: list[int]) -> None:
        """What must not run twice, as it would in a trial."""
        if facts.name in _UNSUPPORTED:
            raise NotReplayableError(f"it calls {facts.name}")
        if not (facts.written or facts.is_random or "batch_norm" in facts.name):
            return
        given = dict(zip(facts.parameters, args, strict=False)) | kwargs
        if facts.is_random and ("dropout_p" not in facts.parameters or given.get("dropout_p")):
            raise NotReplayableError("it draws random numbers")
        self._mapped([given.get(name) for name in facts.written], written)
        if given.get("training"):  # its schema leaves these out
            self._mapped([given.get("running_mean"), given.get("running_var")], written)
        for buffer in map(self._buffers.__getitem__, written):
            if buffer.kind == HELD or (buffer.kind == INPUT and buffer.place >= self._states):
                whose = "one of its own tensors" if buffer.kind == HELD else "an input"
                raise NotReplayableError(f"it writes to {whose}")

    def _add(
        self, function: Any, args: Any, kwargs: Any, result: Any, written: list[int], needed: bool
    ) -> None:
        used: list[int] = []
        args, kwargs = self._mapped(args, used), self._mapped(kwargs, used)
        results, writes = [], [*written]
        for each in result if type(result) in (tuple, list) else (result,):
            if isinstance(each, Tensor):
                results.append(made := self._new_buffer(each))
                writes += [made.buffer] if made else []
            elif type(each) in CONSTANT_TYPES:
                results.append(each)
                needed = needed or each is not None
            else:
                raise NotReplayableError(f"it calls {function}")
        if needed or writes or result is None:
            reads = tuple([buffer for buffer in used if buffer not in written])
            needed = needed or result is None
            self._append(TorchStep(function, args, kwargs, (*results,), reads, (*writes,), needed))

    def _add_constant(self, tensor: Tensor) -> None:
        if tensor.numel() > _LARGEST_CONSTANT or not tensor.untyped_storage().resizable():
            raise NotReplayableError("it makes a tensor of NumPy's memory, or a large one of lists")
        if made := self._new_buffer(tensor):
            args, writes = (Constant(tensor),), (made.buffer,)
            self._append(TorchStep(Tensor.clone, args, {}, (made,), (), writes, False))

    def _on_native(self, kernel: Any, values: Sequence[Any]) -> None:
        with without_function_modes():
            self._safely(self._add_native, kernel, values)

    def _add_native(self, kernel: Any, values: Sequence[Any]) -> None:
        if self._launch is None:  # the operator around it is the step
            return
        (first, declared), used = self._launch, list[int]()
        views = self._mapped(tuple(values), used)
        writes = tuple([buffer for buffer in used if buffer >= first or buffer in declared])
        writes = tuple([b for b in writes if self._buffers[b].kind == MADE or b in declared])
        self._append(NativeStep(kernel, views, tuple([b for b in used if b not in writes]), writes))

    def _append(self, step: Step) -> None:
        if len(self._steps) >= _MOST_STEPS:
            raise NotReplayableError(f"it has more than {_MOST_STEPS} steps")
        self._steps.append(step)

    def _mapped(self, value: Any, used: list[int]) -> Any:
        """With a View in place of each tensor. `used` gains their buffers."""
        if isinstance(value, Tensor):
            view = self._view(value)
            used.append(view.buffer)
            return view
        if type(value) in (tuple, list):
            return type(value)([self._mapped(item, used) for item in value])
        if type(value) is dict:
            return {name: self._mapped(item, used) for name, item in value.items()}
        return value

    def _view(self, tensor: Tensor) -> View:
        storage = _storage(tensor)
        if tensor.device != self._device:
            raise NotReplayableError("it uses more than one device")
        if storage not in self._known:
            if storage not in self._given:
                raise NotReplayableError("it reads a tensor that is neither an input nor its own")
            self._enter(storage, *self._given[storage])
        buffer, start = self._known[storage]
        offset = int(tensor.storage_offset()) * tensor.itemsize - start
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _new_buffer(self, tensor: Tensor) -> View | None:
        """None if it lies in one that exists."""
        storage = _storage(tensor)
        if storage in self._known or storage in self._given:
            return None
        return self._enter(storage, MADE, 0, tensor)

    def _enter(self, storage: StorageWeakRef, kind: str, place: int, tensor: Tensor) -> View:
        whole = View(len(self._buffers), tensor.dtype, tuple(tensor.shape), tensor.stride(), 0)
        self._known[storage] = whole.buffer, int(tensor.storage_offset()) * tensor.itemsize
        nbytes = tensor.untyped_storage().nbytes() if kind == MADE else 0
        self._buffers.append(Buffer(kind, place, whole, nbytes))
        return whole


def is_dense(tensor: Tensor) -> bool:
    """Whether its sizes, strides and memory say all about it."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta) and has_storage(tensor)


def _storage(tensor: Tensor) -> StorageWeakRef:
    if not is_dense(tensor):
        raise NotReplayableError("it uses a tensor that is not a plain one")
    return StorageWeakRef(tensor.untyped_storage())


@functools.cache
def _facts_of(func: Any, device_type: str) -> _Facts:
    arguments, name = schema_of(func).arguments, func.overloadpacket.__name__
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    composite = is_composite(func, device_type)
    # A composite one, such as `reshape`, may copy.
    is_view = (func.is_view and not composite) or torch.Tag.inplace_view in func.tags
    is_view = is_view and name not in (*_UNSUPPORTED, "lift_fresh")
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return _Facts(name, tuple(a.name for a in arguments), written, is_random, is_view, composite)
