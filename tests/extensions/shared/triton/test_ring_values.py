"""Our backward kernels give one block's share of the gradients, as a split sequence needs."""

import pytest
import torch

from kernel_loader import KernelLoader, record_calls
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from kernel_loader.extensions.ops.attention.sharded.blocks import Backward, Forward
from kernel_loader.extensions.ops.attention.sharded.schedule import Band, Block

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreted")]

NAME = "flash_attention_triton"


def in_two_blocks(q, k, v, causal=False, window=None, return_lse=True, **options):
    kernel, band = KernelLoader().load(NAME), Band.of(q.shape[1], k.shape[1], causal, window)
    blocks = [
        Block(slice(rows.start, rows.stop), slice(seen.start, seen.stop), given)
        for keys in (range(9), range(9, k.shape[1]))
        for rows, seen, given in band.calls(range(q.shape[1]), keys)
    ]

    class Merged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            forward = Forward(kernel, options, q, v.shape[3], None, training=True)
            forward.add(blocks, k, v)
            ctx.softmax = forward.finish()
            return ctx.softmax.out.to(q.dtype), ctx.softmax.lse()[..., 0].mT

        @staticmethod
        def backward(ctx, grad_out, grad_lse):
            backward = Backward(kernel, options, q, ctx.softmax, grad_out, grad_lse.mT[..., None])
            grad_k, grad_v = torch.zeros(k.shape), torch.zeros(v.shape)
            with record_calls() as calls:
                backward.add(blocks, k, v, grad_k, grad_v)
            assert not calls.counts, "a forward was repeated"
            return backward.grad_q, grad_k, grad_v

    with record_calls() as calls:
        result = Merged.apply(q, k, v)
    assert calls.counts == {NAME: len(blocks)}
    return result


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"causal": True}),
        ("float32", {"scale": -0.3}),
        ("float32", {"scale": 20.0}),
        ("bfloat16", {"softcap": 2.0, "window": (9, 2)}),
    ],
    ids=str,
)
def test_the_blocks_gradients_add_up(dtype, options):
    draw = Draw(0, getattr(torch, dtype))
    inputs = {"q": draw(2, 23, 2, 16), "k": draw(2, 20, 1, 16), "v": draw(2, 20, 1, 8)}
    arguments = with_grad(inputs, "qkv") | options | {"return_lse": True}
    assert not mismatches(in_two_blocks, textbook, arguments, dtype)
