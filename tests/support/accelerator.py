"""The CPU standing in for an accelerator: what would wait for one, and a graph that replays."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernel_loader.extensions.core import waiting
from tests.support.operators import Operators

_COPIES = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)


def as_accelerator():
    """Inside, the library treats CPU tensors as ones that it must not read."""
    return mock.patch.object(waiting, "_is_host", lambda device: False)


class _Copies(TorchFunctionMode):
    """Copies between host and device, which run no operator when both are the CPU."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_globals["__name__"]
        if func in _COPIES or (func is torch.tensor and caller.startswith("kernel_loader")):
            self.found.append(func.__name__)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def waits(operators=None):
    """Gives a list of the calls in the block that would wait for an accelerator."""
    with operators or Operators() as seen, _Copies(seen.host_reads):
        yield seen.host_reads


class Graph(Operators):
    """As a CUDA graph: a replay runs the captured operators on the same memory, and no Python."""

    def __init__(self, function):
        super().__init__()
        self._steps = []
        function()  # a warm-up
        with contextlib.ExitStack() as stack:
            for module in (torch.cpu, torch.cuda):  # transformers asks the second
                asked = "is_current_stream_capturing"
                stack.enter_context(mock.patch.object(module, asked, lambda: True, create=True))
            waited = stack.enter_context(waits(self))
            self._result = function()
        assert not waited

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._steps.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self._steps:
            again = func(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)
        return self._result
