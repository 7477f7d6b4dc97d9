"""Attention over a sequence that is split between ranks, on each rank's plain tensors.

Keys and values go straight from their owner to each rank in turn, and their gradients straight
back. So a rank never passes on what it does not need itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.ops.attention.sharded.blocks import Backward, Forward, Softmax
from kernel_loader.extensions.ops.attention.sharded.peers import Peers, Transfer
from kernel_loader.extensions.ops.attention.sharded.schedule import Piece, Schedule, Step

Pair = Sequence[Tensor]  # of keys and of values


class Ring(NamedTuple):
    kernel: Any
    options: dict[str, Any]  # those that all blocks share
    peers: Peers
    schedule: Schedule
    training: bool


class RingAttention(torch.autograd.Function):
    """Returns the output and the lse of the rank's own queries."""

    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        peers, (held, worked, steps) = ring.peers, ring.schedule
        (q,) = peers.move([q], held, worked)
        forward = Forward(ring.kernel, ring.options, q, v.shape[3], sinks, ring.training)
        with without_autocast(q.device.type):
            for step, pairs in _arrivals(peers, steps, (k, v)):
                for place, piece in enumerate(step.used):
                    peers.attempt(forward.add, piece.blocks, *pairs[place])
        peers.agree()
        softmax = forward.finish()
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, *softmax)
        out, lse = peers.move([softmax.out.to(q.dtype), softmax.lse()], worked, held)
        return out, lse[..., 0].mT.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        ctx.ring.peers.attempt(_refuse_a_graph)
        with torch.no_grad():
            return RingAttention._gradients(ctx, grad_out, grad_lse)

    @staticmethod
    def _gradients(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        ring, (q, k, v, sinks, *softmax) = ctx.ring, ctx.saved_tensors
        peers, (held, worked, steps) = ring.peers, ring.schedule
        seeds = peers.move([grad_out, grad_lse.mT[..., None]], held, worked)
        backward = Backward(ring.kernel, ring.options, q, Softmax(*softmax), *seeds)
        sums = _KeyGradients(peers, [backward.grad_q.new_zeros(x.shape) for x in (k, v)])
        with without_autocast(q.device.type):
            for step, pairs in _arrivals(peers, steps, (k, v)):
                shares = [sums.room_for(piece) for piece in step.used]
                for place, piece in enumerate(step.used):
                    peers.attempt(backward.add, piece.blocks, *pairs[place], *shares[place])
                sums.send_home(step, shares)
            grad_k, grad_v = sums.finish()
            grad_sinks = backward.grad_sinks(sinks) if ctx.needs_input_grad[4] else None
        peers.agree()
        (grad_q,) = peers.move([backward.grad_q.to(q.dtype)], worked, held)
        return None, grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), grad_sinks


def _refuse_a_graph() -> None:
    """At once: torch's `once_differentiable` may let a second derivative drop our term unseen."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True cannot be used when q is sharded by sequence: "
            "that attention has no second derivative"
        )


def _arrivals(peers: Peers, steps: Sequence[Step], own: Pair) -> Iterator[tuple[Step, list[Pair]]]:
    """Each step with the keys and values of its pieces, while those of the next are on the way."""

    def fetch(step: Step) -> tuple[list[Pair], Transfer]:
        pairs = [
            _part(own, piece) if piece.owner == peers.rank else _empty(own, piece)
            for piece in step.used
        ]
        sends = [(piece.user, x) for piece in step.lent for x in _part(own, piece)]
        return pairs, peers.start(sends, _borrowed(step, pairs))

    coming = fetch(steps[0])
    for place, step in enumerate(steps):
        pairs, transfer = coming
        transfer.wait()
        if place + 1 < len(steps):
            coming = fetch(steps[place + 1])
        yield step, pairs
        pairs.clear()  # before there is room for yet another step's


class _KeyGradients:
    """Sums the gradients of a rank's own keys and values, which arrive during the next step."""

    def __init__(self, peers: Peers, zeros: Pair) -> None:
        self._peers, self._sums = peers, zeros
        self._transfer = Transfer([], [])
        self._awaited: list[tuple[Piece, Pair]] = []

    def room_for(self, piece: Piece) -> Pair:
        if piece.owner == self._peers.rank:
            return _part(self._sums, piece)
        return [x.zero_() for x in _empty(self._sums, piece)]

    def send_home(self, step: Step, shares: Sequence[Pair]) -> None:
        self.finish()
        self._awaited = [(piece, _empty(self._sums, piece)) for piece in step.lent]
        receives = [(piece.user, x) for piece, pair in self._awaited for x in pair]
        self._transfer = self._peers.start(_borrowed(step, shares), receives)

    def finish(self) -> Pair:
        self._transfer.wait()
        for piece, pair in self._awaited:
            for total, share in zip(_part(self._sums, piece), pair, strict=True):
                total.add_(share)
        self._awaited = []
        return self._sums


def _borrowed(step: Step, pairs: Sequence[Pair]) -> list[tuple[int, Tensor]]:
    """The tensors for pieces of other ranks, each with its owner."""
    used = zip(step.used, pairs, strict=True)
    return [(piece.owner, x) for piece, pair in used if piece.owner != piece.user for x in pair]


def _part(own: Pair, piece: Piece) -> Pair:
    return [x[:, piece.keys] for x in own]


def _empty(like: Pair, piece: Piece) -> Pair:
    return [x.new_empty(len(x), piece.keys.stop - piece.keys.start, *x.shape[2:]) for x in like]
