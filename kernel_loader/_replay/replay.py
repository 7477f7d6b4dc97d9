"""When a model's calls are recorded, tried, and at last replayed.

Recording has a budget: a few seconds at first, and then a share of the time of the calls that were
not replayed. A model keeps a bounded number of recordings, and drops the oldest.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from kernel_loader._dispatch import recording
from kernel_loader._replay.arguments import Pass
from kernel_loader._replay.graphs import IN_THE_KERNELS, Graphs, keeps_busy, require_graphs
from kernel_loader._replay.lengths import derived_tape
from kernel_loader._replay.program import Program
from kernel_loader._replay.recorder import Recorder, is_dense
from kernel_loader._replay.shelf import Shelf
from kernel_loader._replay.snapshot import Snapshot
from kernel_loader._replay.tape import STEP_BYTES, NotReplayableError, Tape
from kernel_loader._replay.trial import ANOTHER_RESULT, is_same, put_back
from kernel_loader._replay.trust import require_no_hooks, require_tested_code
from kernel_loader._stored import stored
from kernel_loader.extensions.core.generated import MISS
from kernel_loader.extensions.core.isolation import allowing_waits
from kernel_loader.extensions.core.modes import is_unobserved, watcher
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.core.torch_private import (
    empty_strided_cpu,
    function_modes,
    gpu_settings,
    has_global_hooks,
)
from kernel_loader.extensions.core.waiting import is_host
from kernel_loader.extensions.shared.runner.steps import library

Forward = Callable[..., Any]
# Given the model, its eager call and the arguments. Raises NotReplayableError.
Adapter = Callable[[Module, Forward, tuple[Any, ...], dict[str, Any]], Pass]

MOST_SHAPES = 1024
MOST_BYTES = 32 << 20  # of one model's programs
_EAGER_CALLS = 2  # of a shape before it is recorded, since first calls load kernels
_FIRST_PAUSE = 8  # calls after a failure; each further one doubles it
_MOST_VARIANTS = 3  # of a shape, where the pass branches on values
_MOST_MISSES = 16  # beyond the hits
_MOST_SOURCES = 32  # tapes that are kept, to derive those of other lengths
# Recording may take this many seconds, and this share of the time of the eager calls since.
ALLOWANCE, _EARNED = 3.0, 0.2
_EARNED_BY_A_GPU_STEP = 1.0  # which will repeat, and of which a graph saves nearly all
_EARNED_BY_A_GRAPH = 0.5  # of the time that it saves
# A call that takes longer than this for each layer is all kernels, and would gain nothing.
_SECONDS_FOR_A_LAYER = 5e-4


class _Shape:
    """What is known of the calls that have one key."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.programs: tuple[Program | Graphs, ...] = ()
        self.tapes: list[Tape] = []  # that no second recording has confirmed
        self.on_trial: Program | Graphs | None = None
        self.source: Tape | None = None  # its first recording, from which others are derived
        self.sources_seen = math.inf if on_gpu else 0  # by the last attempt to derive its own
        self.wait, self.pause, self.misses = _EAGER_CALLS - on_gpu, _FIRST_PAUSE, 0
        self.seconds = math.inf  # of the fastest eager call
        self.has_failed = False
        self.is_timed = not on_gpu  # whether a graph is known to have something to gain


class _Thread(threading.local):
    is_inside = False  # a model that will replay as a whole, so that its parts need not


_thread = _Thread()


@stored
class Replay:
    """The programs of one model. A copy or a pickle keeps only the setting."""

    def __init__(self, any_code: bool) -> None:
        self.any_code = any_code
        self.obstacle: str | None = None  # the latest
        self.shelf = Shelf()
        self._holds_graphs = False
        self._companion: Replay | None = None
        self._weights: Any = None  # a weak reference, which tells when they leave the GPU
        self._credit, self._layers, self._sources = ALLOWANCE, 0, 0
        # Replaced as one, since a program is right only while its snapshot holds.
        self._known: tuple[Snapshot | None, dict[Any, _Shape]] = None, {}
        self._learning = threading.Lock()
        self._undisturbed: dict[int, Any] = {}  # by thread: what was checked, and its memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.any_code,)

    def programs(self, model: Module) -> list[Program | Graphs]:
        """Those that would run now."""
        snapshot, shapes = self._known
        current = [*shapes.values()] if snapshot and snapshot.holds(model) else []
        return [program for shape in current for program in shape.programs]

    def companion(self) -> "Replay":
        """For work of ours between the model's passes, whose graphs go when these do."""
        self._companion, self._holds_graphs = self._companion or Replay(any_code=True), True
        return self._companion

    def check(self, model: Module) -> Snapshot:
        """Raises `NotReplayableError` if no call of the model could be replayed."""
        require_no_hooks(model)
        snapshot = Snapshot(model)
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise NotReplayableError("it is spread over several devices")
        if not self.any_code:
            require_tested_code(snapshot)
        return snapshot

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For a loop that runs no code of the user's, so that one check of the model will do."""
        self._undisturbed[thread := threading.get_ident()] = None
        try:
            yield
        finally:
            self._undisturbed.pop(thread, None)

    def call(
        self,
        model: Module,
        forward: Forward,
        args: Any,
        kwargs: Any,
        adapter: Adapter | None = None,
    ) -> Any:
        """`forward(model, *args, **kwargs)`, by a program if there is one."""
        if is_compiling():
            return forward(model, *args, **kwargs)
        if torch.is_grad_enabled() and self._holds_graphs and model.training:
            self._release()
        if torch.is_grad_enabled() or _thread.is_inside or not _is_unwatched():
            return forward(model, *args, **kwargs)
        try:
            given = (adapter or plain_pass)(model, forward, args, kwargs)
            if on_gpu := not is_host(device := given.device):
                require_graphs(device)
        except NotReplayableError as error:
            self.obstacle, given = str(error), None
        if given is None:
            self._disturb()
            return forward(model, *args, **kwargs)
        settings = (device, gpu_settings()) if on_gpu else None
        key = given.key, torch.is_inference_mode_enabled(), torch.get_default_dtype(), settings
        known = self._known
        snapshot, shape = known[0], known[1].get(key)
        if snapshot and shape and shape.programs:
            if (_memory := self._checked(model, snapshot)) is None:
                self._known, shape = (None, {}), None
            elif (result := self._replayed(shape, given, snapshot)) is not MISS:
                return given.finish(given.trimmed(result))
        return self._unreplayed(model, given, key, shape or self._new_shape(key, on_gpu))

    def _release(self) -> None:
        """For a model that trains, or whose weights have moved. Its tapes stay."""
        self._holds_graphs, self._companion = False, None
        self.shelf.clear()
        for shape in [*self._known[1].values()]:
            for program in shape.programs:
                program.release()

    def _checked(self, model: Module, snapshot: Snapshot) -> Any:
        """What keeps the model's memory alive, or None if the model has changed."""
        thread = threading.get_ident()
        if (checked := self._undisturbed.get(thread)) and checked[0] is snapshot:
            return checked
        checked = snapshot, snapshot.memory()
        if not snapshot.holds(model):
            return None
        if thread in self._undisturbed:
            self._undisturbed[thread] = checked
        return checked

    def _disturb(self) -> None:
        """The model's own code may change it."""
        if (thread := threading.get_ident()) in self._undisturbed:
            self._undisturbed[thread] = None

    def _replayed(self, shape: _Shape, given: Pass, snapshot: Snapshot) -> Any:
        for program in shape.programs:
            if (result := program.run(given.tensors, snapshot.tensors)) is not MISS:
                shape.misses -= shape.misses > 0
                if shape.on_gpu:
                    self._credit = min(self._credit + _EARNED_BY_A_GRAPH * shape.seconds, ALLOWANCE)
                return result
        shape.misses += 1
        if shape.misses > _MOST_MISSES:
            shape.programs = ()
            what = "the place of its state" if shape.on_gpu else "a value that it reads"
            self._fail(shape, f"{what} keeps changing")
        return MISS

    def _new_shape(self, key: Any, on_gpu: bool) -> _Shape:
        shapes = self._known[1]
        for old in [*shapes][: -MOST_SHAPES + 1]:
            shapes.pop(old, None)
        return shapes.setdefault(key, _Shape(on_gpu))

    def _unreplayed(self, model: Module, given: Pass, key: Any, shape: _Shape) -> Any:
        self._disturb()
        shape.wait -= shape.wait > -1
        is_due = shape.wait < 0 and len(shape.programs) < _MOST_VARIANTS
        derives = shape.wait < 1 and shape.sources_seen < self._sources and not given.states
        if not (is_due or derives) or not self._pays(model, given, shape):
            return self._eagerly(given, shape)
        if not self._learning.acquire(False):
            return self._eagerly(given, shape)
        start = time.perf_counter()
        try:
            if derives and (derived := self._derived(model, key, shape)):
                return self._try_derived(given, shape, *derived)
            if not is_due:
                return self._eagerly(given, shape)
            with allowing_waits():
                return self._learn(model, given, key, shape)
        finally:
            self._credit -= max(time.perf_counter() - start - shape.seconds, 0)
            if shape.on_gpu:  # where a first recording also compiles kernels
                self._credit = max(self._credit, -ALLOWANCE)
            self._learning.release()

    def _pays(self, model: Module, given: Pass, shape: _Shape) -> bool:
        if self._credit <= 0 and not (shape.tapes or shape.on_trial):
            return False
        if shape.on_gpu:  # the host's clock says nothing yet, so `_learn` asks the GPU
            return True
        self._layers = self._layers or sum(1 for _ in model.modules())
        is_quick = shape.seconds < self._layers * _SECONDS_FOR_A_LAYER
        if not (pays := is_quick or self.any_code or given.states > 0):
            self.obstacle = IN_THE_KERNELS
        return pays

    def _eagerly(self, given: Pass, shape: _Shape) -> Any:
        start = time.perf_counter()
        try:
            _thread.is_inside = not shape.has_failed
            result = given.call()
        finally:
            _thread.is_inside = False
        seconds = time.perf_counter() - start
        shape.seconds = min(shape.seconds, seconds)
        earned = _EARNED_BY_A_GPU_STEP if shape.on_gpu and given.states else _EARNED
        self._credit = min(self._credit + earned * seconds, ALLOWANCE)
        return result

    def _derived(self, model: Module, key: Any, shape: _Shape) -> tuple[Tape, Snapshot] | None:
        (snapshot, shapes), shape.sources_seen = self._known, self._sources
        if shape.programs or shape.has_failed or shapes.get(key) is not shape:
            return None
        sources = {other: each.source for other, each in [*shapes.items()] if each.source}
        tape = derived_tape(key, sources)
        return (tape, snapshot) if tape and snapshot and snapshot.holds(model) else None

    def _try_derived(self, given: Pass, shape: _Shape, tape: Tape, snapshot: Snapshot) -> Any:
        """If it is wrong, the shape is recorded as any other."""
        shape.sources_seen = math.inf
        _memory, found = snapshot.memory(), MISS
        with contextlib.suppress(NotReplayableError):
            program = Program(tape, given, snapshot.tensors)
            found = program.run(given.tensors, snapshot.tensors)
        result = self._eagerly(given, shape)
        if found is not MISS and is_same(found, given.as_recorded(result)):
            self._accept(shape, program)
        return result

    def _learn(self, model: Module, given: Pass, key: Any, shape: _Shape) -> Any:
        """Makes the call, and takes one step towards a program: a recording, or the trial."""
        try:
            snapshot = self._snapshot(model, key, shape)
            recorder = Recorder(given, snapshot.tensors)
        except NotReplayableError as error:
            self._fail(shape, str(error))
            snapshot = None
        if snapshot is None:
            return self._eagerly(given, shape)
        if shape.on_gpu and shape.programs:  # the tape is known, and only a graph is missing
            shape.on_trial = shape.programs[0]
        if shape.on_trial:
            return self._try(given, shape, snapshot)
        rehearsal = functools.partial(_rehearsed, recorder, given)
        if not (shape.is_timed or given.states):
            result, is_busy = keeps_busy(given.device, lambda: self._eagerly(given, shape))
            shape.is_timed = not is_busy
            if is_busy:
                self._fail(shape, IN_THE_KERNELS)
            elif given.rehearse:
                self._keep(model, given, shape, snapshot, rehearsal)
            return result
        if given.rehearse is None:
            try:
                result = recorder.run(given.call)
            except Exception as error:
                # Some calls refuse a capture, and cannot tell a recording from one.
                if not (shape.on_gpu and recorder.has_changed_nothing and not given.states):
                    raise
                self._fail(shape, f"it cannot be captured ({error})")
            else:
                self._keep(model, given, shape, snapshot, lambda: recorder.tape(result))
                return result
            return self._eagerly(given, shape)
        self._keep(model, given, shape, snapshot, rehearsal)
        return self._try(given, shape, snapshot) if shape.on_trial else self._eagerly(given, shape)

    def _snapshot(self, model: Module, key: Any, shape: _Shape) -> Snapshot:
        try:
            if not shape.on_gpu:
                library()
        except RefusalError as error:
            raise NotReplayableError(f"the runner is not available: {error.refusal}") from None
        snapshot, shapes = self._known
        if snapshot is None or not snapshot.holds(model) or shapes.get(key) is not shape:
            shapes = shapes if snapshot is None else {}
            shape.programs, shape.tapes, shape.on_trial, shape.source = (), [], None, None
            self._known = None, {**shapes, key: shape}
            self._known = (snapshot := self.check(model)), self._known[1]
        if shape.on_gpu:
            self._release_with_weights(model)
        return snapshot

    def _release_with_weights(self, model: Module) -> None:
        self._holds_graphs, replay = True, weakref.ref(self)

        def release(_: Any) -> None:
            if alive := replay():
                alive._release()

        if (weight := next(filter(is_dense, model.parameters()), None)) is not None:
            self._weights = weakref.ref(weight.untyped_storage(), release)

    def _keep(
        self,
        model: Module,
        given: Pass,
        shape: _Shape,
        snapshot: Snapshot,
        made: Callable[[], Tape],
    ) -> None:
        """A tape goes on trial once a second recording has equalled it."""
        try:
            tape = made()
            if not (given.has_same_arguments() and snapshot.holds(model)):
                raise NotReplayableError("it changes its arguments or its own attributes")
            if tape in shape.tapes:
                held, shape.tapes = snapshot.tensors, []
                shape.on_trial = Graphs(tape, given) if shape.on_gpu else Program(tape, given, held)
            elif len(shape.tapes) == _MOST_VARIANTS:
                raise NotReplayableError("its steps differ from call to call")
            else:
                shape.tapes.append(tape)
                if not (given.states or shape.source or shape.on_gpu):
                    shape.source, self._sources = tape, self._sources + 1
                    self._make_room(0)
        except NotReplayableError as error:
            self._fail(shape, str(error))

    def _try(self, given: Pass, shape: _Shape, snapshot: Snapshot) -> Any:
        program, shape.on_trial, _memory = shape.on_trial, None, snapshot.memory()
        assert program is not None
        fault = None
        try:
            with put_back(given.once):
                found = program.first_run(given, snapshot.tensors)
                written = [state.clone() for state in given.once]
        except (NotReplayableError, torch.OutOfMemoryError) as error:
            fault = str(error)
        start, result = time.perf_counter(), self._eagerly(given, shape)
        if fault is None and found is MISS:
            if shape.misses < _MOST_MISSES:  # this call took another branch
                shape.on_trial, shape.misses = program, shape.misses + 1
                return result
            fault = ANOTHER_RESULT
        if fault is None:
            wanted = given.as_recorded(result), [*given.once]
            fault = program.fault((given.trimmed(found), written), wanted, start)
        if fault is None:
            self._accept(shape, program)
        else:
            self._fail(shape, fault)
        return result

    def _accept(self, shape: _Shape, program: Program | Graphs) -> None:
        if program not in shape.programs:
            self._make_room(program.nbytes)
            shape.programs += (program,)
        shape.tapes, shape.on_trial, shape.has_failed, self.obstacle = [], None, False, None

    def _make_room(self, nbytes: int) -> None:
        sources = 0
        for other in [*self._known[1].values()][::-1]:  # the oldest go
            nbytes += sum(each.nbytes for each in other.programs)
            if other.source:
                nbytes, sources = nbytes + STEP_BYTES * len(other.source.steps), sources + 1
            if nbytes > MOST_BYTES:
                other.programs = ()
            if nbytes > MOST_BYTES or sources > _MOST_SOURCES:
                other.source = None

    def _fail(self, shape: _Shape, reason: str) -> None:
        shape.tapes, shape.on_trial, shape.source = [], None, None
        shape.misses, shape.has_failed = 0, True
        shape.wait, shape.pause, self.obstacle = shape.pause, 2 * shape.pause, reason


def plain_pass(model: Module, forward: Forward, args: Any, kwargs: Any) -> Pass:
    return Pass(functools.partial(forward, model, *args, **kwargs), (args, kwargs))


def _is_unwatched() -> bool:
    if recording.active or function_modes() or has_global_hooks() or watcher():
        return False
    return is_unobserved(()) and bool(empty_strided_cpu) and not torch.is_autocast_enabled("cpu")


def _rehearsed(recorder: Recorder, given: Pass) -> Tape:
    assert given.rehearse is not None
    try:
        with put_back(given.once):
            return recorder.tape(recorder.run(given.rehearse))
    except NotReplayableError:
        raise
    except Exception as error:  # the real call follows, and raises if the input is at fault
        raise NotReplayableError(f"its code cannot take a length as a tensor ({error})") from None
