"""An op that has backends but no `Op`: its arguments reach them as given."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Bound, judged_dtypes
from kernel_loader.extensions.core.torch_private import in_forward_ad


class Undeclared:
    """Stands in for a `Contract`."""

    declaration = None
    reference_cost = None
    run_sharded = None
    before_raising = None

    def __init__(self, op: str) -> None:
        self.op = op
        self.aliases: Mapping[str, str] = {}
        self.signature = inspect.signature(self.bind).replace(
            return_annotation=inspect.Signature.empty
        )

    def checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Bound, None]:
        return self.bind(*args, **kwargs), None

    def bind(self, /, *args: Any, **kwargs: Any) -> Bound:
        """Every tensor counts. If all backends refuse that, the first one alone does."""
        options = tuple(kwargs)
        direct = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        loose = _described(direct[:1], direct[:1], direct, (), options, None)
        placed = tensors_in(args)
        every = placed + tensors_in([kwargs[name] for name in sorted(kwargs)])
        dual = ("forward_ad",) if in_forward_ad() else ()
        call = _described(placed[:1], every, every, dual, options, tuple(loose))
        return call, args, kwargs


def keeping_tangents(backend: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch takes a missing tangent for zero, and such an op has no reference to hand over to."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        outputs = [out for out in tensors_in(result) if out.is_floating_point()]
        if outputs and _has_tangent(tensors_in((args, kwargs))) and not _has_tangent(outputs):
            raise RuntimeError(
                f"{backend} does not support forward-mode AD: it dropped the tangents; "
                "declare the op with kernel_loader.Op, whose reference then serves such calls"
            )
        return result

    return call


def _has_tangent(tensors: list[Tensor]) -> bool:
    return any([forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors])


def _described(
    first: list[Tensor],
    judged: list[Tensor],
    every: list[Tensor],
    features: tuple[str, ...],
    options: tuple[str, ...],
    fallback: tuple[Any, ...] | None,
) -> Call:
    if not judged:
        return Call("cpu", None, "none", (), options)
    is_integral = not any([tensor.dtype.is_floating_point for tensor in judged])
    dtypes = judged_dtypes(judged[:1] if is_integral else first, judged)
    device, others = judged[0].device, []
    for tensor in judged[1:]:
        if tensor.device.type != device.type and tensor.device.type not in others:
            others.append(tensor.device.type)
    backward = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in every])
    features = ("backward", *features) if backward else features
    head = (device.type, device.index, dtypes[0], features, options)
    return Call(*head, (), None, tuple(others), dtypes[1:], False, None, fallback)
