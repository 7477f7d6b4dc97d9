"""For one row, a launch costs more than a norm or a sum, so the products beside them take them in.

A layer cannot do that by itself, since those steps lie on the two sides of another module's call.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from kernel_loader._replay.tape import TorchStep, View
from kernel_loader.extensions.core.torch_private import schema_of

_RMS = 1  # as the launch of `fused_linear` counts its norms


def joined(steps: list[TorchStep], returned: Collection[int]) -> list[TorchStep]:
    uses = Counter(buffer for step in steps for buffer in (*step.reads, *step.writes))
    passing = {buffer for buffer, count in uses.items() if count == 2 and buffer not in returned}
    kept: list[TorchStep] = []
    for step in steps:
        kept.append(step)
        if _op(step) != "fused_linear" or len(kept) < 2:
            continue
        norm, product = kept[-2:]
        if not _normalizes(norm, product, passing):
            continue
        if _op(norm) == "rms_norm":
            kept[-2:] = [_with_norm(product, norm, norm.args[0])]
        elif len(kept) > 2 and (summed := _with_sum(kept[-3], norm, passing)):
            kept[-3:] = [summed, _with_norm(product, norm, norm.results[1])]
    return kept


def _op(step: TorchStep) -> str | None:
    function: Any = step.function
    is_ours = getattr(function, "namespace", None) == "kernel_loader"
    return function.overloadpacket.__name__ if is_ours else None


def _named(step: TorchStep) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(step.function).arguments)
    return dict(zip(names, step.args, strict=True))


def _is_row_like(view: View, other: View) -> bool:
    is_row = math.prod(view.size[:-1]) == 1 and view.stride[-1:] == (1,)
    return is_row and (view.size, view.dtype) == (other.size, other.dtype)


def _is_same_row(view: View, whole: View) -> bool:
    return _is_row_like(view, whole) and (view.buffer, view.offset) == (whole.buffer, whole.offset)


def _normalizes(norm: TorchStep, product: TorchStep, passing: Collection[int]) -> bool:
    if _op(norm) not in ("rms_norm", "add_rms_norm"):
        return False
    given, x, weight = _named(product), product.args[0], _named(norm)["weight"]
    if given["norm"] or x.buffer not in passing or not _is_same_row(x, norm.results[0]):
        return False
    is_alike = weight is None or (weight.dtype, weight.stride) == (x.dtype, (1,))
    return is_alike and _is_row_like(norm.args[0], x)


def _with_norm(product: TorchStep, norm: TorchStep, x: View) -> TorchStep:
    given = _named(norm)
    return _changed(product, x=x, norm=_RMS, norm_weight=given["weight"], eps=given["eps"])


def _with_sum(product: TorchStep, norm: TorchStep, passing: Collection[int]) -> TorchStep | None:
    if _op(product) != "fused_linear":
        return None
    given, out, total = _named(product), product.results[0], norm.results[1]
    if given["residual"] or given["weight_2"] or out.buffer not in passing:
        return None
    for own, other in (norm.args[:2], norm.args[1::-1]):
        if _is_same_row(own, out) and _is_row_like(other, out) and total[1:] == out[1:]:
            writes = (*(total.buffer if b == out.buffer else b for b in product.writes),)
            results = (total, *product.results[1:])
            return _changed(product, residual=other)._replace(results=results, writes=writes)
    return None


def _changed(step: TorchStep, **arguments: Any) -> TorchStep:
    args = (*(_named(step) | arguments).values(),)
    return step._replace(args=args, reads=(*(a.buffer for a in args if type(a) is View),))
