"""The CPU standing in for a GPU that has streams, pools and graphs, with their rules enforced.

As on a GPU, a capture computes nothing, and a replay knows only the addresses that were captured.
What a GPU would get wrong in silence is either spoilt with NaN or noted as a fault.
"""

import contextlib
import gc
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_loader._replay import capture, graphs
from tests.support.accelerator import as_accelerator
from tests.support.operators import Operators

_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__")


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        pass


class _Address:
    """Of a tensor. It does not keep the memory."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage, self.start = StorageWeakRef(storage), storage.data_ptr()
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype = tensor.dtype

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None:  # but another tensor may lie there now
            alive = (each for each in gc.get_objects() if type(each) is Tensor and each.is_cpu)
            storages = (each.untyped_storage() for each in alive if each.layout is torch.strided)
            storage = next(each for each in storages if each.data_ptr() == self.start)
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def _spoil(tensor):
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)


class _Graph(Operators):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.nodes, self.made, self._undo, self.is_broken = gpu, [], [], [], False

    def capture_begin(self, pool, capture_error_mode):
        gpu = self.gpu
        gpu.require(gpu.current_stream() is not gpu.default_stream, "a capture needs a side stream")
        gpu.require(capture_error_mode != "global", "other threads could not allocate")
        gpu.require(not gc.isenabled(), "a collection could destroy a graph during a capture")
        gpu.require(pool.stream is None or len(pool.graphs), "the pool has lost all its graphs")
        gpu.require(pool.stream in (None, gpu.current_stream()), "a pool needs one side stream")
        self.pool, pool.stream, self._random = pool, gpu.current_stream(), gpu.generator.state
        self._random.is_locked, gpu.thread.capture = True, self
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, tree_leaves((args, kwargs))
        if func.is_view:
            return func(*args, **kwargs)
        self.gpu.on_capture(func)
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self._undo += [(t, t.clone()) for t in tree_leaves(value) if t is not None]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.host_reads:
            self.gpu.wait(self.host_reads[-1])
        new = [t if isinstance(t, Tensor) else None for t in tree_leaves(result)]
        new = [None if t is None or any(t is g for g in given) else t for t in new]
        self.made += [t for t in new if t is not None and func.__name__ != "_unsafe_view.default"]
        self.nodes.append((func, *tree_map_only(Tensor, _Address, (args, kwargs)), new))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        self.gpu.thread.capture = None
        while self._undo:
            Tensor.copy_(*self._undo.pop())
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")
        self._random.is_locked = False
        self.pool.graphs.add(self)
        self.gpu.captures += 1
        self.gpu.reserved += max([0, *(each.nbytes for each in self.made)])
        for each in self.made:
            _spoil(each)

    def replay(self):
        gpu, profile = self.gpu, sys.getprofile()
        sys.setprofile(None)
        gpu.thread.is_replaying = True
        try:
            user = vars(self.pool).setdefault("user", gpu.current_stream())
            gpu.require(user is gpu.current_stream(), "a pool's graphs run in two streams")
            gpu.require(gpu.thread.capture is None, "a graph is launched within a capture")
            for each in (each for graph in [*self.pool.graphs] for each in graph.made):
                _spoil(each)
            for func, args, kwargs, results in self.nodes:
                try:
                    args, kwargs = tree_map_only(_Address, _Address.tensor, (args, kwargs))
                except StopIteration:
                    gpu.require(False, f"{func} uses memory that was freed")
                again = tree_leaves(func(*args, **kwargs))
                for kept, new in zip(results, again, strict=True):
                    if kept is not None and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)
            gpu.on_replay(self)
            gpu.replays.append(self.names)
        finally:
            gpu.thread.is_replaying = False
            sys.setprofile(profile)


class _Generator:
    def __init__(self):
        self.state = self.clone_state()

    def clone_state(self):
        return SimpleNamespace(is_locked=False)

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


class _Thread(threading.local):
    stream = capture = None
    is_replaying = False


class _Event:
    """The host sees a copy that did not block only once it has waited for a later event."""

    def __init__(self, **options):
        self._copies = []

    def record(self):
        self._copies, self._gpu.copies = self._gpu.copies, []
        self._replays = len(self._gpu.replays)

    def synchronize(self):
        if self._copies and self._replays == len(self._gpu.replays):  # nothing is queued behind it
            self._gpu.wait("synchronize")
        for target, source in self._copies:
            target.copy_(source)
        self._copies = []


class Gpu:
    """`replays` has the launches of each, and `waits` how many replays came before each wait."""

    def __init__(self):
        self.thread, self.default_stream, self.generator = _Thread(), Stream(), _Generator()
        self.faults, self.replays, self.waits, self.copies, self.pools = [], [], [], [], []
        self.captures = self.reserved = 0
        self.memory = self.free = 1 << 34
        self.on_capture = self.on_replay = lambda _: None
        self._on_host = set()

    def require(self, holds, fault):
        if not holds:
            self.faults.append(fault)
            raise RuntimeError(fault)

    def wait(self, name):
        if self.thread.capture:
            self.thread.capture.is_broken = True
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        if not self.thread.is_replaying:
            self.waits.append((name, len(self.replays)))

    def current_stream(self, device=None):
        return self.thread.stream or self.default_stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    def graph_pool_handle(self):
        self.pools.append(SimpleNamespace(graphs=weakref.WeakSet(), stream=None))
        return self.pools[-1]

    @contextlib.contextmanager
    def counting_waits(self):
        """With no mode of torch's, under which nothing would be replayed."""

        def counted(name, stock):
            def read(tensor, *args):
                if StorageWeakRef(tensor.untyped_storage()) not in self._on_host:
                    self.wait(name)
                return stock(tensor, *args)

            return read

        methods = {name: counted(name, getattr(Tensor, name)) for name in _READS}
        with mock.patch.multiple(Tensor, **methods):
            yield self.waits

    def _copy(self):
        def copy_(target, source, non_blocking=False):
            if not non_blocking:
                return torch._C.TensorBase.copy_(target, source)
            self._on_host.add(StorageWeakRef(target.untyped_storage()))
            self.copies.append((target, source.clone()))
            return target.fill_(True if target.dtype is torch.bool else -1)

        return copy_

    def _api(self):
        return dict(
            CUDAGraph=lambda: _Graph(self),
            Stream=Stream,
            stream=self.stream,
            current_stream=self.current_stream,
            device=contextlib.nullcontext,
            graph_pool_handle=self.graph_pool_handle,
            default_generators=[self.generator],
            is_current_stream_capturing=lambda: self.thread.capture is not None,
            get_device_properties=lambda _: SimpleNamespace(total_memory=self.memory),
            mem_get_info=lambda _: (self.free, self.memory),
            memory_reserved=lambda _: self.reserved,
            memory_allocated=lambda _: self.reserved,
            empty_cache=lambda: None,
        )


@contextlib.contextmanager
def as_gpu():
    gpu = Gpu()
    with (
        as_accelerator(),
        mock.patch.multiple(torch.cpu, create=True, **gpu._api()),
        mock.patch.object(torch, "Event", type("Event", (_Event,), {"_gpu": gpu})),
        mock.patch.multiple(graphs, current_gpu=lambda: None, current_stream_of=gpu.current_stream),
        mock.patch.object(Tensor, "copy_", gpu._copy()),
        mock.patch.multiple(capture, _broken=[], _pools=weakref.WeakSet()),
        mock.patch.multiple(graphs, _SLOWEST=1e9, _LAG_SECONDS=1e9),  # times mean nothing here
    ):
        yield gpu
    assert not gpu.faults
    assert not gpu.generator.state.is_locked, "no random number could be drawn any more"
