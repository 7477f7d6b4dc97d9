"""Watching kernels in Triton's interpreter, for the faults that their values would not show."""

import ctypes

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from kernel_loader.extensions.core.modes import can_read


class _Patching:
    def __enter__(self):
        self._patches = pytest.MonkeyPatch()
        self._patch(self._patches)
        return self

    def __exit__(self, *error):
        self._patches.undo()


class Launches(_Patching):
    """`grids` and `products`, the count of matrix products, are by the kernel's name."""

    def __init__(self, run=True):
        self.grids, self.products, self._run, self._recorded = {}, {}, run, []

    def replay(self):
        for launch, arguments, options in self._recorded:
            launch(*arguments, **options)

    def _patch(self, patches):
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

        run, dot = GridExecutor.__call__, InterpreterBuilder.create_dot

        def recording_run(launch, *arguments, **options):
            self._recorded.append((launch, arguments, options))
            self.grids[launch.fn.__name__] = launch.grid
            if self._run:
                run(launch, *arguments, **options)

        def counting_dot(*arguments):
            name = self._recorded[-1][0].fn.__name__
            self.products[name] = self.products.get(name, 0) + 1
            return dot(*arguments)

        patches.setattr(GridExecutor, "__call__", recording_run)
        patches.setattr(InterpreterBuilder, "create_dot", counting_dot)


class Touched(_Patching):
    """Kernels go on after a failed assertion, as other programs would on a GPU.

    `outside` names those that left their tensors, and `racing` those that wrote an address twice.
    """

    def __init__(self):
        self.outside, self.racing, self.failed_assertions = set(), set(), set()

    def _patch(self, patches):
        from triton.language.semantic import TritonSemantic
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

        run = GridExecutor.__call__
        load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

        def watched_run(launch, *arguments, **options):
            self._name, self._asserts = launch.fn.__name__, options.get("debug")
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            self._extents = np.array([_extent(x) for x in tensors], dtype=np.uint64)
            self._written = [np.empty(0, np.uint64)]
            run(launch, *arguments, **options)
            written = np.concatenate(self._written)
            if len(np.unique(written)) < len(written):
                self.racing.add(self._name)

        def allowed(pointers, mask):
            at, (first, last) = pointers.data[..., None], self._extents.T
            inside, wanted = ((first <= at) & (at <= last)).any(-1), mask.data.astype(bool)
            if (wanted & ~inside).any():
                self.outside.add(self._name)
            return TensorHandle(wanted & inside, mask.dtype)

        def watched_load(builder, pointers, mask, *rest):
            return load(builder, pointers, allowed(pointers, mask), *rest)

        def watched_store(builder, pointers, values, mask, *rest):
            mask = allowed(pointers, mask)
            self._written.append(pointers.data[mask.data])
            return store(builder, pointers, values, mask, *rest)

        def noted_assert(semantic, condition, message, mask=None):
            if self._asserts and not condition.handle.data.all():
                self.failed_assertions.add(message)

        patches.setattr(GridExecutor, "__call__", watched_run)
        patches.setattr(InterpreterBuilder, "create_masked_load", watched_load)
        patches.setattr(InterpreterBuilder, "create_masked_store", watched_store)
        patches.setattr(TritonSemantic, "device_assert", noted_assert)


def _extent(x):
    """The addresses of its first and last elements."""
    if not x.numel():
        return 1, 0
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.element_size()


def poison_new_memory(monkeypatch):
    """So that reading what no kernel wrote, or returning it, shows."""

    def poisoned(x, *shape, **options):
        made = new_empty(x, *shape, **options)
        if type(made) is torch.Tensor and made.is_cpu and can_read(made):
            ctypes.memset(made.data_ptr(), 0xFF, made.nbytes)  # NaN, or -1
        return made

    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
