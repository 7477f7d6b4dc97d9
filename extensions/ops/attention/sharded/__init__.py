"""Attention on DTensors.

Batch entries and heads are independent, so each rank serves its own. Ranks that split a sequence
work together: see `ring`.

The other tensors are placed as `q` is, or replicated, and a plain tensor counts as replicated.
Heads must split evenly, but a single key head may be replicated. Packed inputs split by head only.
A split sequence needs a backend with `return_lse`, and to train, one whose lse has a gradient. If a
rank dies outside a kernel, the others wait until the process group times out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.ops.attention.contract import ring_dims
from kernel_loader.extensions.ops.attention.dense import real_tokens
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.extensions.ops.attention.sharded.layout import Layout
from kernel_loader.extensions.ops.attention.sharded.peers import Peers
from kernel_loader.extensions.ops.attention.sharded.ring import Ring, RingAttention
from kernel_loader.extensions.ops.attention.sharded.schedule import Band, schedule_for

_OVER_A_RING = ("scale", "causal", "window", "softcap", "sinks", "return_lse")


def run_sharded(kernel: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The result is laid out as q is. An operand that is a plain tensor counts as replicated."""
    if not isinstance(q, DTensor):
        raise TypeError("q must be a DTensor, because another argument is one")
    if ring_dims(q):
        return _attend_together(kernel, q, k, v, options)
    layout = Layout(q, k.shape[-2])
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
    operands = (("q", q), ("k", k), ("v", v))
    inputs = (layout.local(name, x, batch, heads, heads - 1) for name, x in operands)
    result = kernel(*inputs, **options)
    out, lse = result if options.get("return_lse") else (result, None)
    return _whole(layout, q, out, lse)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_together(
    kernel: Callable[..., Any], q: DTensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Any:
    peers = Peers(q, ring_dims(q)[0])
    found = peers.attempt(_own_parts, peers, q, k, v, options)
    peers.agree(_describe(q=q, k=k, v=v, **options))
    assert found
    layout, inputs = found
    queries, keys = q.shape[1], k.shape[1]
    band = Band.of(queries, keys, options.get("causal", False), options.get("window"))
    ring = Ring(
        kernel,
        {name: options[name] for name in ("scale", "softcap") if name in options},
        peers,
        schedule_for(queries, keys if len(inputs[0]) else 0, band, peers.count, peers.rank),
        training=any(map(wants_grad, inputs)),
    )
    out, lse = RingAttention.apply(ring, *inputs)  # type: ignore[no-untyped-call]
    return _whole(layout, q, out, lse if options.get("return_lse") else None)


def _own_parts(
    peers: Peers, q: DTensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Layout, list[Any]]:
    """This rank's q, k, v and sinks, checked so that each transfer has the size that is awaited."""
    if refused := [name for name in options if name not in _OVER_A_RING]:
        raise ValueError(
            f"{' and '.join(refused)} cannot be used when q is sharded by sequence; "
            "shard it by batch entry or by head instead"
        )
    dim, *others = ring_dims(q)
    if others:
        raise ValueError(
            f"q has placements {q.placements}, but only one dimension of the mesh can split the "
            "sequence; flatten those dimensions into one"
        )
    layout, parts = Layout(q, k.shape[2]), []
    if (place := layout.mesh.get_coordinate()) and place[dim] != peers.rank:
        raise ValueError(
            f"dimension {dim} of q's mesh splits the sequence, so its ranks must be in rising order"
        )
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        parts.append(layout.local(name, tensor, batch=0, heads=2, sequence=1))
        shape, wanted = tuple(parts[-1].shape), layout.own_shape(tensor.shape)
        if shape != wanted:
            raise ValueError(
                f"this rank's shard of {name} has shape {shape}, but its placements give it "
                f"{wanted} of {tuple(tensor.shape)}; cut the shards as torch.chunk does"
            )
    sinks = options.get("sinks")
    return layout, [*parts, None if sinks is None else layout.local("sinks", sinks, None, 0)]


def _describe(**arguments: Any) -> str:
    """All that must be the same on ranks that share a sequence."""
    return ", ".join(
        f"{name}={tuple(x.shape)} {x.dtype}{' requires_grad' * wants_grad(x)}"
        if isinstance(x, Tensor)
        else f"{name}={'SeqLenInfo' if isinstance(x, SeqLenInfo) else x}"
        for name, x in arguments.items()
    )


def _whole(layout: Layout, q: Tensor, out: Tensor, lse: Tensor | None) -> Any:
    batch, heads = (0, 2) if q.dim() == 4 else (None, 1)
    out = layout.whole(out, (*q.shape[:-1], out.shape[-1]), batch, heads, heads - 1)
    if lse is None:
        return out
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return out, layout.whole(lse, lse_shape, batch, heads - 1, heads)
