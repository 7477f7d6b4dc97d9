"""Seeing to it that a write to an argument lands in the caller's tensor, once for each element."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from kernel_loader.extensions.core.arguments import is_expanded, tensors_in
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.modes import is_unobserved


def protected(writes: Sequence[str], values: Mapping[str, Any], facts: Facts) -> Facts:
    """Raises for an argument that cannot be written. Returns the facts that a plan may rely on."""
    for name in writes:
        value = values[name]
        for place, tensor in enumerate(value if isinstance(value, list) else tensors_in(value)):
            if not tensor.is_contiguous() and _may_overlap(tensor):
                label = name if tensor is value else f"{name}[{place}]"
                fault = "is an expanded view" if is_expanded(tensor) else "may overlap itself"
                raise ValueError(f"{label} {fault}, so it cannot be updated in place")
        view = (facts.views or {}).get(name)
        if view and value is not None and is_unobserved((value,)) and _is_copy(view(value), value):
            raise ValueError(
                f"{name} has strides {value.stride()}, with which the op would update a copy of "
                "it; make it contiguous"
            )
    # A plan takes any strides for a tensor that grows.
    if facts.growth and any([name in facts.growth.dims for name in writes]):
        return facts._replace(growth=None)
    return facts


def _may_overlap(tensor: Tensor) -> bool:
    """Each stride must clear all that the smaller ones reach, as after any slice or permutation."""
    dims = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    for i, (_, step) in enumerate(dims):
        reach = sum([(n - 1) * s for j, (n, s) in enumerate(dims) if j != i and s <= step])
        if step <= reach:
            return True
    return False


def _is_copy(view: Tensor, tensor: Tensor) -> bool:
    return view.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
