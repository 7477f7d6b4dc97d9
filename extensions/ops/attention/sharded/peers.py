"""The ranks that share a sequence: sending to them, and failing together with them.

NCCL runs transfers in the order in which they were started. So whatever is sent in a rank's n-th
batch is received in its peer's n-th batch, in the same order, and empty batches are skipped.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_loader.extensions.core.refusal import NoKernelError
from kernel_loader.extensions.ops.attention.sharded.schedule import (
    Spans,
    overlap,
    with_offsets,
    within,
)

Result = TypeVar("Result")
Parcels = Sequence[tuple[int, Tensor]]  # each with the rank at the other end

_ERROR_TYPES = (NoKernelError, ValueError, TypeError, RuntimeError)
_MESSAGE_BYTES = 4096


class Transfer(NamedTuple):
    operations: list[dist.P2POp]  # they keep the tensors alive
    requests: list[Any]

    def wait(self) -> None:
        for request in self.requests:
            request.wait()
        self.requests.clear()
        self.operations.clear()


class Peers:
    """The ranks along one dimension of the mesh of a DTensor."""

    def __init__(self, q: Any, dim: int) -> None:
        mesh = q.device_mesh
        self.count, self.rank = mesh.size(dim), mesh.get_local_rank(dim)
        self._group, self._device = mesh.get_group(dim), q.device
        carriers = dist.get_backend_config(self._group).split(",")
        if q.is_meta or (not q.is_cpu and f"{q.device.type}:gloo" in carriers):
            raise ValueError(
                f"q is sharded by sequence, but its process group ({', '.join(carriers)}) cannot "
                f"send {q.device.type} tensors from rank to rank; GPUs need nccl"
            )
        others = (i for i in range(mesh.ndim) if i != dim and mesh.size(i) > 1)
        self._other_groups = [mesh.get_group(i) for i in others]
        self._error: Exception | None = None

    def start(self, sends: Parcels, receives: Parcels) -> Transfer:
        """Begin one batch. The tensors that receive must be contiguous."""
        operations = [
            dist.P2POp(
                operation, tensor.contiguous(), dist.get_global_rank(self._group, rank), self._group
            )
            for operation, parcels in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in parcels
            if tensor.numel()
        ]
        return Transfer(operations, dist.batch_isend_irecv(operations) if operations else [])

    def move(
        self, tensors: Sequence[Tensor], have: Sequence[Spans], want: Sequence[Spans]
    ) -> list[Tensor]:
        """Deal the tokens of `(B, S, ...)` tensors anew. `have` and `want` are by rank."""
        if have == want:
            return list(tensors)
        length = sum(map(len, want[self.rank]))
        moved = [x.new_empty(len(x), length, *x.shape[2:]) for x in tensors]
        sends, receives, places = [], [], []
        for rank in range(self.count):
            for old, new in zip(tensors, moved, strict=True):
                for source, target in _shared(have[self.rank], want[rank]):
                    if rank == self.rank:
                        new[:, target] = old[:, source]
                    else:
                        sends.append((rank, old[:, source]))
                for _, target in _shared(have[rank], want[self.rank]) if rank != self.rank else ():
                    places.append(new[:, target])
                    receives.append((rank, new.new_empty(places[-1].shape)))
        self.start(sends, receives).wait()
        for place, (_, received) in zip(places, receives, strict=True):
            place.copy_(received)
        return moved

    def attempt(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Keep an error for `agree`, and do no more work: the others still await our transfers."""
        if self._error is None:
            try:
                return work(*args)
            except Exception as error:
                self._error = error
        return None

    def fail(self, error: Exception) -> None:
        """Stand in for the first `agree` of a call that this rank cannot even start."""
        self._error = error
        self.agree()

    def agree(self, call: str = "") -> None:
        """Raise on every rank of the mesh if one has failed, or if peers differ in their `call`."""
        digest = zlib.crc32(call.encode())
        highest = torch.tensor([self._error is not None, digest, -digest], device=self._device)
        dist.all_reduce(highest, dist.ReduceOp.MAX, self._group)
        trouble = highest[:1] + highest[1] + highest[2]
        for group in self._other_groups:
            dist.all_reduce(trouble, dist.ReduceOp.MAX, group)
        if trouble.item():
            raise self._shared_error(call)

    def _shared_error(self, call: str) -> Exception:
        error, self._error = self._error, None
        callers: dict[str, int] = {}
        for rank, text in enumerate(self._gather(call, self._group)):
            callers.setdefault(text, dist.get_global_rank(self._group, rank))
        calls = [f"rank {rank} has {text}" for text, rank in callers.items() if text]
        if len(calls) > 1:
            error = ValueError(
                f"ranks that share a sequence must make the same call, but {calls[0]} and "
                f"{calls[1]}. If the shards are uneven, DTensor.from_local needs the whole shape "
                "and stride"
            )
        report = ""
        if error is not None:
            kind = next((i for i, t in enumerate(_ERROR_TYPES) if isinstance(error, t)), -1)
            text = str(error).partition("\nSee also:")[0]  # which NoKernelError adds again
            report = f"{kind} attention failed on rank {dist.get_rank()}: {text}"
        for group in (self._group, *self._other_groups):
            report = next(filter(None, self._gather(report, group)), "")
        place, _, message = report.partition(" ")
        return error or _ERROR_TYPES[int(place)](message)

    def _gather(self, text: str, group: dist.ProcessGroup) -> list[str]:
        """Each rank's text. torch's gather of objects needs NumPy and a current device."""
        padded = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        mine = torch.tensor([*padded], dtype=torch.uint8, device=self._device)
        every = [torch.empty_like(mine) for _ in range(group.size())]
        dist.all_gather(every, mine, group)
        return [bytes(each.tolist()).rstrip(b"\0").decode(errors="ignore") for each in every]


def _shared(have: Spans, want: Spans) -> list[tuple[slice, slice]]:
    """The tokens that are in both, by their places in each."""
    return [
        (within(common, old, old_offset), within(common, new, new_offset))
        for old, old_offset in with_offsets(have)
        for new, new_offset in with_offsets(want)
        if (common := overlap(old, new))
    ]
