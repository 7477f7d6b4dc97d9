"""The steps that a model may take on logits that do not exist yet.

Each takes the arguments of torch's function, with `Logits` for the stand-ins, and returns None
for any use that it does not know.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.integrations.transformers.loss.formula import Formula
from kernel_loader.nn._fit import is_plain_beside


class Logits(NamedTuple):
    formula: Formula
    dtype: torch.dtype

    @property
    def hidden(self) -> Tensor:
        return self.formula.products[0].hidden

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.hidden.shape[:-1], self.formula.products[0].weight.shape[0]


def _is_factor(number: Any) -> bool:
    """Any few of these multiply to a number that float32 holds."""
    return type(number) in (int, float) and 1e-6 <= abs(number) <= 1e6


def _multiply(x: Logits, factor: Any) -> Logits | None:
    return Logits(x.formula.times(factor), x.dtype) if _is_factor(factor) else None


def _divide(x: Logits, divisor: Any) -> Logits | None:
    return _multiply(x, 1 / divisor) if _is_factor(divisor) else None


def _tanh(x: Logits) -> Logits | None:
    return Logits(x.formula._replace(cap=1.0), x.dtype) if x.formula.cap is None else None


def _add(x: Logits, y: Any) -> Logits | None:
    if not isinstance(y, Logits) or (x.shape, x.hidden.device) != (y.shape, y.hidden.device):
        return None
    if x.formula.cap is not None or y.formula.cap is not None:
        return None
    products = x.formula.products + y.formula.products
    return Logits(Formula(products), torch.promote_types(x.dtype, y.dtype))


def _to(x: Logits, *wanted: Any, dtype: Any = None, device: Any = None) -> Logits | None:
    for each in (*wanted, dtype, device):
        if isinstance(each, torch.dtype) and each in FLOAT_DTYPES:
            x = x._replace(dtype=each)
        elif each is not None and not (isinstance(each, torch.device) and each == x.hidden.device):
            return None
    return x


def _reshape(x: Logits, *sizes: Any) -> Logits | None:
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if not shape or any(type(size) is not int for size in shape):
        return None
    *rows, last = shape
    classes, tokens = x.shape[-1], math.prod(x.shape[:-1])
    if last != classes and (last != -1 or math.prod(rows) != tokens):
        return None
    return Logits(x.formula.with_rows(lambda h: h.reshape(*rows, h.shape[-1])), x.dtype)


def _pick_rows(x: Logits, index: Any) -> Logits | None:
    """By slices or a mask, which leave the classes alone."""
    parts, dims = index if type(index) is tuple else (index,), len(x.shape)
    if is_plain_beside(index, x.hidden):
        known = index.dtype is torch.bool and index.dim() < dims
    elif parts and all(part is ... or type(part) is slice for part in parts):
        known = parts[-1] == slice(None) or (... not in parts and len(parts) < dims)
    else:
        known = False
    return Logits(x.formula.with_rows(lambda h: h[index]), x.dtype) if known else None


def _cross_entropy(
    x: Logits,
    target: Any,
    *,
    ignore_index: Any = -100,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
    **others: Any,
) -> Tensor | None:
    if len(x.shape) != 2 or any(value is not None for value in others.values()):
        return None
    if not is_plain_beside(target, x.hidden) or target.dtype is not torch.int64:
        return None
    if target.shape != x.shape[:1] or type(ignore_index) is not int:
        return None
    loss = x.formula.loss(
        target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    is_widened = x.dtype is not torch.float64 and autocast_dtype(target.device.type) is not None
    return loss.to(torch.float32 if is_widened else x.dtype)


STEPS: dict[Any, Callable[..., Logits | Tensor | None]] = {
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), _multiply),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), _divide),
    **dict.fromkeys((Tensor.add, Tensor.__add__, torch.add), _add),
    **dict.fromkeys((Tensor.tanh, torch.tanh), _tanh),
    **dict.fromkeys((Tensor.view, Tensor.reshape), _reshape),
    Tensor.to: _to,
    Tensor.float: lambda x: _to(x, torch.float32),
    Tensor.contiguous: lambda x: x,
    Tensor.__getitem__: _pick_rows,
    F.cross_entropy: _cross_entropy,
}
