"""torch's small operators as native steps, where those give the same bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernel_loader._replay.tape import NativeStep, TorchStep, View
from kernel_loader.extensions.core.arguments import DTYPE_NAMES, INDEX_DTYPES
from kernel_loader.extensions.runtime.native import DTYPES
from kernel_loader.extensions.shared.runner.steps import library

Native = list[NativeStep] | None

_COPY, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = range(5)  # as in elementwise.cpp
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DIMS = 4
_aten = torch.ops.aten


def natively(step: TorchStep) -> Native:
    """None if torch must run it."""
    lower = _LOWERINGS.get(step.function)
    out = step.args[0] if step.results == (None,) and step.args else step.results[0]
    if lower is None or type(out) is not View or 0 in out.size:
        return None
    return lower(step, out) if DTYPE_NAMES[out.dtype] in DTYPES else None


def _arithmetic(operation: int) -> Callable[[TorchStep, View], Native]:
    def lower(step: TorchStep, out: View) -> Native:
        if step.kwargs or len(step.args) != 2 or out.dtype not in _FLOATS:
            return None
        a, b = step.args
        # torch would round a wider operand first, and its releases differ about a number.
        allowed = _FLOATS if out.dtype is torch.float32 else (out.dtype,)
        if type(a) is not View or a.dtype not in allowed:
            return None
        if type(b) is View:
            return _combined(operation, out, a, b) if b.dtype in allowed else None
        is_exact = type(b) is float or (type(b) is int and abs(b) < 1 << 24)
        if not is_exact or (out.dtype is not torch.float32 and operation != _MULTIPLY):
            return None
        return _combined(operation, out, a, number=float(b))

    return lower


def _copied(source: View, out: View) -> Native:
    converts = source.dtype in _FLOATS and out.dtype in _FLOATS
    converts = converts or (source.dtype, out.dtype) == (torch.int64, torch.float32)
    return _combined(_COPY, out, source) if converts or source.dtype is out.dtype else None


def _copy(step: TorchStep, out: View) -> Native:
    source = step.args[step.function is _aten.copy_.default]
    return _copied(source, out) if type(source) is View else None


def _cat(step: TorchStep, out: View) -> Native:
    dim, steps, offset = (*step.args, 0)[1] % len(out.size), [], out.offset
    for part in (part for part in step.args[0] if 0 not in part.size):
        if (copy := _copied(part, out._replace(size=part.size, offset=offset))) is None:
            return None
        steps += copy
        offset += part.size[dim] * out.stride[dim] * out.dtype.itemsize
    return None if step.kwargs else steps


def _embedding(step: TorchStep, out: View) -> Native:
    table, indices = step.args[:2]
    if indices.dtype not in INDEX_DTYPES or table.stride[1:] != (1,):
        return None
    if not (_is_contiguous(indices) and _is_contiguous(out)):
        return None
    reads = (table.buffer, indices.buffer)
    return [NativeStep(library().look_up, (table, indices, out), reads, (out.buffer,))]


def _combined(
    operation: int, out: View, a: View, b: View | None = None, number: float = 0.0
) -> Native:
    sources = [a] if b is None else [a, b]
    if any(source.buffer == out.buffer and source != out for source in sources):
        return None  # they may overlap
    if (views := _in_four_dims(out, sources)) is None:
        return None
    values = (operation, views[1], views[2] if b else None, number, views[0])
    reads = tuple(source.buffer for source in sources)
    return [NativeStep(library().combine, values, reads, (out.buffer,))]


def _in_four_dims(out: View, sources: Sequence[View]) -> list[View] | None:
    """All broadcast to the output, in the order of its memory, with neighbours joined."""
    every, count = (out, *sources), len(out.size)
    dims: list[tuple[int, list[int]]] = []  # a size, and each tensor's stride
    for dim in sorted(range(-count, 0), key=out.stride.__getitem__):
        if out.size[dim] == 1:
            continue
        strides = [v.stride[dim] if -dim <= len(v.size) and v.size[dim] > 1 else 0 for v in every]
        if dims and strides == [dims[-1][0] * stride for stride in dims[-1][1]]:
            dims[-1] = dims[-1][0] * out.size[dim], dims[-1][1]
        else:
            dims.append((out.size[dim], strides))
    dims += [(1, [1] * len(every))] * (_DIMS - len(dims))
    if len(dims) > _DIMS or dims[0][1][0] != 1:
        return None
    size = tuple(size for size, _ in reversed(dims))
    return [
        view._replace(size=size, stride=tuple(strides[i] for _, strides in reversed(dims)))
        for i, view in enumerate(every)
    ]


def _is_contiguous(view: View) -> bool:
    expected = 1
    for size, stride in zip(view.size[::-1], view.stride[::-1], strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


_OPERATIONS = {"add": _ADD, "sub": _SUBTRACT, "mul": _MULTIPLY, "div": _DIVIDE}
_LOWERINGS: dict[Any, Callable[[TorchStep, View], Native]] = {
    **{
        getattr(_aten, name + suffix).Tensor: _arithmetic(operation)
        for name, operation in _OPERATIONS.items()
        for suffix in ("", "_")
    },
    **dict.fromkeys((_aten.clone.default, _aten._to_copy.default, _aten.copy_.default), _copy),
    _aten.cat.default: _cat,
    _aten.embedding.default: _embedding,
}
