"""A tape on a GPU: one graph for each stream, and for each place at which its state has lain."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.guard import Guard
from kernel_loader._replay.arguments import Pass
from kernel_loader._replay.capture import Graph, api_of, has_graphs, require_room
from kernel_loader._replay.device_steps import DeviceSteps
from kernel_loader._replay.tape import STEP_BYTES, NotReplayableError, Tape
from kernel_loader._replay.trial import ANOTHER_RESULT, is_close, put_back
from kernel_loader.extensions.core.generated import MISS
from kernel_loader.extensions.core.torch_private import current_gpu, current_stream_of

_MOST_GRAPHS = 4
# Of the eager call's time. Other calls share the graph, and may have less to compute.
_SLOWEST = 0.9
# A GPU that ends a call this long after the host, and by this share, was never short of work.
_LAG_SECONDS, _LAG_SHARE = 1e-3, 0.2
IN_THE_KERNELS = "its time is all in the kernels"


class Graphs:
    """As a `Program`. Its graphs hold addresses, but neither the model's tensors nor a state."""

    def __init__(self, tape: Tape, given: Pass) -> None:
        self._steps, self._device = DeviceSteps(tape, given.device), given.device
        self._states = given.states
        # The key of the call has the layouts of its other tensors.
        self._check: Any = Guard(given.tensors[: given.states]).check
        if given.states and not self._check:
            raise NotReplayableError("its state cannot be compared")
        self._needs = self._steps.peak_bytes + sum(t.nbytes for t in given.tensors[given.states :])
        require_room(given.device, self._needs)
        self._graphs: dict[Any, Graph] = {}
        self._on_trial: tuple[Any, Graph, float] | None = None
        self.nbytes = STEP_BYTES * len(tape.steps)

    def run(self, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Any:
        """MISS, with nothing written, unless a graph has passed its trial for this call."""
        graph = self._graphs.get(self._place_of(inputs))
        if graph is None or (self._states and not self._check(*inputs[: self._states])):
            return MISS
        made = graph.run(inputs[self._states :])
        return MISS if made is None else self._steps.result(inputs, made)

    def first_run(self, given: Pass, held: Sequence[Tensor]) -> Any:
        """Captures a graph, which serves no other call yet. Raises `NotReplayableError`."""
        states, inputs = given.tensors[: self._states], given.tensors[self._states :]
        if states and not self._check(*states):
            raise NotReplayableError("its state is not laid out as it was")
        try:
            own = [t.new_empty_strided(t.shape, t.stride()).copy_(t) for t in inputs]
            body = functools.partial(self._steps.run, held, states)
            with put_back(given.once):
                body(own)
            graph = Graph(body, own, self._device, self._needs)
            made = graph.run(inputs)
            self._wait()
            start = time.perf_counter()
            if not self._states:  # the first launch is slower
                graph.run(inputs)
                self._wait()
        except NotReplayableError:
            raise
        except Exception as error:  # the real call follows, and raises if the input is at fault
            raise NotReplayableError(f"its recording does not run ({error})") from None
        self._on_trial = self._place_of(given.tensors), graph, time.perf_counter() - start
        return MISS if made is None else self._steps.result(given.tensors, made)

    def fault(self, found: Any, wanted: Any, start: float) -> str | None:
        """Ends the trial. The eager call, which began at `start`, gave `wanted`."""
        assert self._on_trial is not None
        (place, graph, seconds), self._on_trial = self._on_trial, None
        self._wait()
        if not self._states and seconds > _SLOWEST * (time.perf_counter() - start):
            return IN_THE_KERNELS
        if not is_close(found, wanted, self._steps.dtypes):
            return ANOTHER_RESULT
        self._graphs = dict([*self._graphs.items(), (place, graph)][-_MOST_GRAPHS:])
        return None

    def release(self) -> None:
        """Gives up the device's memory. Capturing again costs much less than recording."""
        self._graphs = {}

    def _place_of(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        stream = current_stream_of(self._device.index)
        return stream, *map(Tensor.data_ptr, inputs[: self._states])

    def _wait(self) -> None:
        api_of(self._device).current_stream(self._device).synchronize()


def keeps_busy(device: torch.device, call: Callable[[], Any]) -> tuple[Any, bool]:
    """The call's result, and whether the host kept the GPU busy, so that a graph gains nothing."""
    stream = api_of(device).current_stream(device)
    stream.synchronize()
    start, result, queued = time.perf_counter(), call(), time.perf_counter()
    stream.synchronize()
    return result, time.perf_counter() - queued > _LAG_SECONDS + _LAG_SHARE * (queued - start)


def require_graphs(device: torch.device) -> None:
    if not has_graphs(device):
        raise NotReplayableError(f"it runs on {device.type}")
    api = api_of(device)
    if current_gpu() == device.index:
        is_captured = api.is_current_stream_capturing()
    else:
        with api.device(device):
            is_captured = api.is_current_stream_capturing()
    if is_captured or torch.is_autocast_enabled(device.type):
        raise NotReplayableError("it runs under autocast, or within the caller's own capture")
