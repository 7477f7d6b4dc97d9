"""From DTensors to each rank's plain tensors, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from kernel_loader.extensions.ops.attention.sharded.schedule import shards


class Layout:
    """What each dimension of q's mesh splits: "batch", "sequence", "heads" or nothing."""

    def __init__(self, q: DTensor, kv_heads: int) -> None:
        self.mesh = q.device_mesh
        self.sizes = {"batch": q.shape[0], "heads": q.shape[-2]}
        known: dict[Placement, str | None] = {Replicate(): None, Shard(q.dim() - 2): "heads"}
        if q.dim() == 4:
            known.update({Shard(0): "batch", Shard(1): "sequence"})
        if any(placement not in known for placement in q.placements):
            raise ValueError(
                f"q has placements {q.placements}, but attention can only be sharded by batch "
                "entry, by sequence or by head, and packed inputs only by head; "
                "redistribute it first"
            )
        self.axes = [known[placement] for placement in q.placements]
        parts = math.prod([self.mesh.size(i) for i, a in enumerate(self.axes) if a == "heads"])
        if q.shape[-2] % parts or (kv_heads > 1 and kv_heads % parts):
            raise ValueError(
                f"q has {q.shape[-2]} heads and k has {kv_heads}, "
                f"which do not split evenly over {parts} ranks"
            )

    def local(
        self,
        name: str,
        tensor: Tensor,
        batch: int | None,
        heads: int | None,
        sequence: int | None = None,
    ) -> Tensor:
        """This rank's part of an operand whose batch, heads and tokens are at these dimensions."""
        if not isinstance(tensor, DTensor):
            replicated = [Replicate()] * self.mesh.ndim
            tensor = DTensor.from_local(tensor, self.mesh, replicated, run_check=False)
        if tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} is on another device mesh than q")
        if batch is not None and tensor.shape[batch] != self.sizes["batch"]:
            batch = None
        if heads is not None and tensor.shape[heads] == 1 != self.sizes["heads"]:
            heads = None
        wanted = self._placements(batch, heads, sequence)
        # By type too: torch 2.6 takes a strided shard, whose order differs, to equal a plain one.
        pairs = zip(tensor.placements, wanted, strict=True)
        if any((type(h), h) != (type(w), w) and not h.is_replicate() for h, w in pairs):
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

    def own_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """What this rank should have of a `(B, S, H, D)` operand."""
        sizes = list(shape)
        for dim, placement in enumerate(self._placements(0, 2 if shape[2] > 1 else None, 1)):
            if isinstance(placement, Shard):
                cut = shards(sizes[placement.dim], self.mesh.size(dim))
                sizes[placement.dim] = len(cut[self.mesh.get_local_rank(dim)])
        return tuple(sizes)

    def whole(
        self, local: Tensor, shape: tuple[int, ...], batch: int | None, heads: int, sequence: int
    ) -> Tensor:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        placements = self._placements(batch, heads, sequence)
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def _placements(
        self, batch: int | None, heads: int | None, sequence: int | None
    ) -> tuple[Placement, ...]:
        places = {"batch": batch, "heads": heads, "sequence": sequence, None: None}
        dims = (places[axis] for axis in self.axes)
        return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
