"""Attention on DTensors. Batch entries and heads are independent, so each rank serves its own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from kernel_loader.extensions.flash_attention.dense import real_tokens
from kernel_loader.extensions.flash_attention.seq_len_info import SeqLenInfo


def run_sharded(kernel: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The result is laid out as q is. An operand that is a plain tensor counts as replicated."""
    if not isinstance(q, DTensor):
        raise TypeError("q must be a DTensor, because another argument is one")
    layout = _Layout(q, k.shape[-2])
    batch, heads = (0, 2) if q.dim() == 4 else (None, 1)
    for name, value in options.items():
        if name == "attn_mask":
            options[name] = layout.local(name, value, batch=0, heads=1)
        elif name in ("alibi_slopes", "sinks"):
            options[name] = layout.local(
                name, value, 0 if value.dim() == 2 else None, value.dim() - 1
            )
        elif isinstance(value, SeqLenInfo) and "batch" in layout.axes:
            real = real_tokens(value, (q if name == "seq_len_info_q" else k).shape[1], q.device)
            options[name] = SeqLenInfo.materialize(layout.local(name, real, batch=0, heads=None))
    inputs = (layout.local(name, x, batch, heads) for name, x in (("q", q), ("k", k), ("v", v)))
    result = kernel(*inputs, **options)

    shape = (*q.shape[:-1], v.shape[-1])
    if not options.get("return_lse"):
        return layout.whole(result, shape, batch, heads)
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    out, lse = result
    return layout.whole(out, shape, batch, heads), layout.whole(lse, lse_shape, batch, heads - 1)


class _Layout:
    """What each dimension of q's mesh splits: "batch", "heads" or nothing."""

    def __init__(self, q: DTensor, kv_heads: int) -> None:
        self.mesh = q.device_mesh
        self.sizes = {"batch": q.shape[0], "heads": q.shape[-2]}
        known: dict[Placement, str | None] = {Replicate(): None, Shard(q.dim() - 2): "heads"}
        if q.dim() == 4:
            known[Shard(0)] = "batch"
        if any(placement not in known for placement in q.placements):
            raise ValueError(
                f"q has placements {q.placements}, but attention can only be sharded by batch "
                "entry or by head; redistribute it first"
            )
        self.axes = [known[placement] for placement in q.placements]
        parts = math.prod(self.mesh.size(i) for i, axis in enumerate(self.axes) if axis == "heads")
        if q.shape[-2] % parts or (kv_heads > 1 and kv_heads % parts):
            raise ValueError(
                f"q has {q.shape[-2]} heads and k has {kv_heads}, "
                f"which do not split evenly over {parts} ranks"
            )

    def local(self, name: str, tensor: Tensor, batch: int | None, heads: int | None) -> Tensor:
        """This rank's part of an operand whose batch and heads are at these dimensions."""
        if not isinstance(tensor, DTensor):
            replicated = [Replicate()] * self.mesh.ndim
            tensor = DTensor.from_local(tensor, self.mesh, replicated, run_check=False)
        if tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} is on another device mesh than q")
        if batch is not None and tensor.shape[batch] != self.sizes["batch"]:
            batch = None
        if heads is not None and tensor.shape[heads] == 1 != self.sizes["heads"]:
            heads = None
        wanted = self._placements(batch, heads)
        if any(
            h != w and not h.is_replicate() for h, w in zip(tensor.placements, wanted, strict=True)
        ):
            raise ValueError(
                f"{name} has placements {tensor.placements}; to go with q it needs {wanted}, "
                "or to be replicated"
            )
        # What ranks share gets a part of its gradient from each.
        gradient = [
            Partial() if axis and placement.is_replicate() else placement
            for axis, placement in zip(self.axes, wanted, strict=True)
        ]
        if tensor.placements != wanted:
            tensor = tensor.redistribute(placements=wanted)
        return tensor.to_local(grad_placements=gradient)

    def whole(self, local: Tensor, shape: tuple[int, ...], batch: int | None, heads: int) -> Tensor:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        placements = self._placements(batch, heads)
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def _placements(self, batch: int | None, heads: int | None) -> tuple[Placement, ...]:
        dims = ({"batch": batch, "heads": heads, None: None}[axis] for axis in self.axes)
        return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
