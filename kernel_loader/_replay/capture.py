"""Capturing a CUDA graph: the memory that graphs share, and a failure that leaves all sound.

The graphs that run in one stream share a pool. They may run in any order, because a graph's inputs
lie outside the pool, and its outputs are copied before the next graph of that pool starts.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._replay.tape import NotReplayableError
from kernel_loader.extensions.core.torch_private import stop_allocating_to_pool

# Of a device's memory: what one graph may need, and what all may hold before another is captured.
_SHARE = 1 / 32
_MOST_BROKEN = 3

Body = Callable[[Sequence[Tensor]], list[Tensor]]


@functools.cache
def api_of(device: torch.device) -> Any:
    """`torch.cuda`, for a GPU of NVIDIA's or AMD's."""
    return getattr(torch, device.type, None)


def has_graphs(device: torch.device) -> bool:
    return hasattr(api_of(device), "CUDAGraph")


def memory_of(device: torch.device) -> int:
    return int(api_of(device).get_device_properties(device).total_memory)


class _Pool:
    def __init__(self, device: torch.device) -> None:
        api = api_of(device)
        self.device, self.handle = device, api.graph_pool_handle()
        # The allocator reuses memory only within a stream, and cuBLAS has a workspace for each.
        # torch hands its streams out in turn, and few programs ask for those of this priority.
        self.capturing_stream = api.Stream(device, priority=-1)
        self.lock = threading.Lock()
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.nbytes = 0


_pools: weakref.WeakSet[_Pool] = weakref.WeakSet()
_open_pools: weakref.WeakValueDictionary[Any, _Pool] = weakref.WeakValueDictionary()  # by stream
_capturing = threading.Lock()  # torch allows one capture at a time
_broken: list[Any] = []  # torch's allocators may still point at these graphs


class Graph:
    """It runs only in the stream that was current when it was made."""

    def __init__(self, body: Body, inputs: list[Tensor], device: torch.device, needs: int) -> None:
        """It owns `inputs`. The body has run on them, so that nothing is compiled or loaded now.

        `needs` is the body's memory, roughly. Raises `NotReplayableError`.
        """
        api = api_of(device)
        with _capturing, api.device(device):
            if len(_broken) >= _MOST_BROKEN:
                raise NotReplayableError("too many captures have failed in this process")
            _make_room(device, needs)
            stream = api.current_stream(device)
            pool = _open_pools.pop(stream, None)  # and none will use it again if this fails
            # torch refuses a pool that has lost all its graphs.
            holders = [each._parts for each in pool.graphs if each._parts] if pool else []
            self._pool = pool = pool if pool and holders else _Pool(device)
            _pools.add(pool)
            graph, before = api.CUDAGraph(), api.memory_reserved(device)
            try:
                with _captured_in(graph, pool):
                    outputs = body(inputs)
            except Exception as error:
                raise NotReplayableError(f"its capture failed ({error})") from None
            finally:
                pool.nbytes += max(api.memory_reserved(device) - before, 0)
            self._parts: tuple[Any, list[Tensor], list[Tensor]] | None = graph, inputs, outputs
            self.nbytes = sum(each.nbytes for each in inputs)
            pool.graphs.add(self)
            _open_pools[stream] = pool

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """New tensors. None, with nothing done, if it has given up its memory."""
        if (parts := self._parts) is None:
            return None
        graph, own_inputs, outputs = parts
        with self._pool.lock:
            for own, given in zip(own_inputs, inputs, strict=True):
                own.copy_(given)
            graph.replay()
            return [*map(Tensor.clone, outputs)]


def require_room(device: torch.device, needs: int) -> None:
    if needs > _SHARE * memory_of(device):
        raise NotReplayableError("its graph would hold too much memory")


def _make_room(device: torch.device, needs: int) -> None:
    """A pool never shrinks, so all its graphs go together."""
    api, pools = api_of(device), [pool for pool in _pools if pool.device == device]
    graphs = [graph for pool in pools for graph in pool.graphs]
    held = sum(pool.nbytes for pool in pools) + sum(graph.nbytes for graph in graphs)
    is_full = held > _SHARE * memory_of(device)
    for graph in graphs if is_full else ():
        graph._parts, graph.nbytes, graph._pool.nbytes = None, 0, 0
    # During a capture, the allocator cannot give its cache back to make room.
    if is_full or api.mem_get_info(device)[0] < 2 * needs:
        api.empty_cache()


@contextlib.contextmanager
def _captured_in(graph: Any, pool: _Pool) -> Iterator[None]:
    """`torch.cuda.graph` would empty the cache each time, and keep its stream after a failure."""
    api = api_of(pool.device)
    with api.stream(pool.capturing_stream), _without_collection():
        try:
            with _random_state_aside(api.default_generators[pool.device.index or 0]):
                graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
            yield
        finally:
            try:
                graph.capture_end()
            except Exception:
                _broken.append(graph)
                stop_allocating_to_pool(pool.device.index, pool.handle)
                raise


@contextlib.contextmanager
def _random_state_aside(generator: Any) -> Iterator[None]:
    """A capture locks the state that it finds: for other threads, and for good if it fails."""
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying another graph would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
