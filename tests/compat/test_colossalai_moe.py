"""`MoeLoader`, against dense formulas in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_loader.compat.colossalai import MoeLoader
from tests.support.drawn import NARROW, seeded
from tests.support.dropins import assert_near

UNITS = {torch.float32: 2**-20, torch.float16: 2**-10, torch.bfloat16: 2**-7}

moe = MoeLoader().load()


def routed(s, e, c, choices):
    """`mask`, `dest_idx`, and the one-hot `(s, e, c)` routing that they stand for."""
    mask, dest_idx = torch.zeros(2, choices, s, dtype=torch.int32)
    dense, queues = torch.zeros(s, e, c, dtype=torch.float64), [0] * e
    for token in range(s):
        for choice, expert in enumerate(torch.randint(e, (choices,)).tolist()):
            dest_idx[choice, token] = expert * c + queues[expert]  # out of range, if it is dropped
            if queues[expert] < c:
                mask[choice, token] = dense[token, expert, queues[expert]] = 1
            queues[expert] += 1
    return mask, dest_idx, dense


@pytest.mark.parametrize("shape", [(1, 1), (2051, 5), (0, 3)])
def test_cumsum_counts_the_tokens_ahead_in_each_queue(shape):
    mask = torch.randint(2, shape, dtype=torch.int32)
    before = mask.clone()
    want = torch.ones(shape[0], shape[0]).tril() @ mask.float() - 1
    torch.testing.assert_close(moe.cumsum_sub_one(mask), want.int(), rtol=0, atol=0)
    assert torch.equal(mask, before)


@seeded(30)
@given(
    st.sampled_from([9, 1, 0]),
    *(st.integers(1, 4), st.integers(1, 5), st.sampled_from([16, 1, 35]), st.integers(1, 3)),
    st.sampled_from(NARROW),
)
def test_dispatch_and_combine_both_ways(served, s, e, c, h, choices, dtype):
    *routing, dense = routed(s, e, c, choices)
    tokens, tokens_grad = torch.randn(2, s, h).to(dtype)
    rows, rows_grad = torch.randn(2, e, c, h).to(dtype)
    logits = torch.rand(s, e).to(dtype)
    got = [
        moe.dispatch_forward(s, e * c, h, tokens, *routing),
        moe.dispatch_backward(s, e * c, h, rows_grad, *routing),
        moe.combine_forward(s, e, c, h, rows, logits, *routing),
        *moe.combine_backward(s, e, c, h, tokens_grad, rows, logits, *routing),
    ]
    want = [
        torch.einsum("sec,sh->ech", dense, tokens.double()).flatten(0, 1),
        torch.einsum("sec,ech->sh", dense, rows_grad.double()),
        torch.einsum("sec,se,ech->sh", dense, logits.double(), rows.double()),
        torch.einsum("sec,se,sh->ech", dense, logits.double(), tokens_grad.double()).flatten(0, 1),
        torch.einsum("sec,ech,sh->se", dense, rows.double(), tokens_grad.double()),
    ]
    assert served.names == {"moe_combine_cpu"}
    assert torch.equal(got[0].double(), want[0])
    for ours, exact in zip(got, want, strict=True):
        assert ours.dtype == dtype and not ours.requires_grad
        assert_near(ours, exact, 2 * UNITS[dtype])


def test_what_is_dropped_is_never_read():
    mask, dest_idx = torch.tensor([[1, 0]]), torch.tensor([[1, -7]])
    spoiled = torch.tensor([[torch.nan], [3.0]])
    assert moe.dispatch_forward(2, 2, 1, spoiled.flip(0), mask, dest_idx).tolist() == [[0], [3]]
    logits = torch.tensor([[torch.nan, 2.0], [torch.nan, torch.nan]])
    assert moe.combine_forward(2, 2, 1, 1, spoiled, logits, mask, dest_idx).tolist() == [[6], [0]]
    grads = moe.combine_backward(2, 2, 1, 1, spoiled.flip(0), spoiled, logits, mask, dest_idx)
    assert [grad.tolist() for grad in grads] == [[[0], [6]], [[0, 9], [0, 0]]]


@pytest.mark.parametrize(
    ("s", "dest_idx", "error", "words"),
    [
        (2, [[0, 4]], ValueError, "dest_idx must be from 0 to 3"),
        (2, [[-1, 2]], ValueError, "dest_idx must be from 0 to 3"),
        (2, [[1, 1]], ValueError, "dest_idx names a slot twice"),
        (2, [[0.0, 1.0]], TypeError, "dest_idx has dtype float32"),
        (2, [0, 1], ValueError, "dest_idx has shape"),
        (3, [[0, 1]], ValueError, r"tokens has shape \(2, 8\), needs \(3, 8\)"),
    ],
)
def test_bad_routing_is_named(s, dest_idx, error, words):
    mask = torch.ones(1, 2, dtype=torch.int32)
    with pytest.raises(error, match=words):
        moe.dispatch_forward(s, 4, 8, torch.ones(2, 8), mask, torch.tensor(dest_idx))
