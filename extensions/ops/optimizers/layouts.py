"""Lists of tensors as multi-tensor kernels need them: contiguous, and paired by place in memory.

`roles` holds the parameters, then their gradients, then any lists that are written. An empty one
is absent.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.optimizers.checks import dtypes_in, shapes_of

Roles = Sequence[Sequence[Tensor]]
_GRADS = 1
_KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
# Each step has some of the states.
_ROLES = (
    "params",
    "grads",
    "masters",
    "exp_avgs",
    "exp_avg_sqs",
    "max_exp_avg_sqs",
    "momentum_buffers",
)


class Flat(list[Tensor]):
    """One of a call's lists, if the op has checked their layouts and they all `lie_alike`.

    They are plain tensors, so a launch may use their addresses with no further look.
    """

    def __init__(self, tensors: list[Tensor], sizes: tuple[int, ...]) -> None:
        super().__init__(tensors)
        self.sizes = sizes
        self.addresses: list[int] = []  # once they are read; it serves only one call


def sizes_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tensors.sizes if isinstance(tensors, Flat) else tuple(map(Tensor.numel, tensors))


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    if not isinstance(tensors, Flat):
        return list(map(Tensor.data_ptr, tensors))
    tensors.addresses = tensors.addresses or list(map(Tensor.data_ptr, tensors))
    return tensors.addresses


def packed(cells: Sequence[int]) -> bytes:
    """As 64-bit integers. "P" takes half the time of "q", and a quarter of an array's."""
    return struct.pack(f"{len(cells)}P", *cells)


def lie_alike(lists: Mapping[str, Sequence[Tensor]]) -> bool:
    """Whether each parameter is dense in memory, and in one order with its gradient and state."""
    roles = [tensors for name, tensors in lists.items() if name in _ROLES]
    return all(_are_flat(tensors) or _share_order(tensors) for tensors in zip(*roles, strict=True))


def roles_of(inputs: Mapping[str, Any]) -> Roles:
    """The lists among a launch's inputs, in the order of the kernels' tables."""
    return [inputs[role] or [] for role in _ROLES if role in inputs]


def check_lists(roles: Roles) -> None:
    """A traced program may give a launch other tensors than the op has checked."""
    if isinstance(roles[0], Flat):
        return
    shapes = shapes_of(roles[0]) if len(roles) > 1 else []
    if any(tensors and shapes_of(tensors) != shapes for tensors in roles[1:]):
        raise ValueError("each list must have the length and shapes of params")
    for dtypes in map(dtypes_in, roles):
        if len(dtypes) > 1 or not dtypes <= _KERNEL_DTYPES:
            raise TypeError("each list must be all float32, all bfloat16 or all float16")


def turns(roles: Roles, *, one_by_one: bool = False) -> list[Roles]:
    """Parameters that share memory are updated in turn, as torch does, and not in a race."""
    if not (one_by_one or _share_memory(roles[0])):
        return [roles]
    return [[tensors[i : i + 1] for tensors in roles] for i in range(len(roles[0]))]


@contextlib.contextmanager
def flattened(roles: Roles) -> Iterator[Roles]:
    """Views where the layouts allow, and otherwise copies, which are written back afterwards."""
    if isinstance(roles[0], Flat) or all(map(_are_flat, roles)):
        yield roles
        return
    flat, copied = [list(tensors) for tensors in roles], []
    present = [(role, tensors) for role, tensors in enumerate(flat) if tensors]
    for i, param in enumerate(roles[0]):
        if _are_flat([tensors[i] for _, tensors in present]):
            continue
        order = _memory_order(param)
        for role, tensors in present:
            view = tensors[i].detach().permute(order)
            tensors[i] = view.resolve_neg().contiguous()
            if tensors[i] is not view and role != _GRADS:
                copied.append((view, tensors[i]))
    yield flat
    for view, copy in copied:
        view.copy_(copy)


def in_any_order(tensors: list[Tensor]) -> list[Tensor]:
    """Contiguous, for a norm: with no copy of what is dense in some layout, as channels-last is."""
    if isinstance(tensors, Flat):
        return tensors
    return [t if t.is_contiguous() else t.permute(_memory_order(t)).contiguous() for t in tensors]


def _are_flat(tensors: Sequence[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))


def _share_order(tensors: Sequence[Tensor]) -> bool:
    order = _memory_order(tensors[0])
    return _are_flat([tensor.permute(order) for tensor in tensors])


def _share_memory(params: Sequence[Tensor]) -> bool:
    if len(set(addresses_of(params))) == len(params):
        return False
    starts = [param.data_ptr() for param in params if param.numel()]
    return len(set(starts)) < len(starts)


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
