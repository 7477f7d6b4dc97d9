"""Infinity and NaN in attention, at sizes that leave rows, keys and columns spare in a kernel."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, results
from tests.support.conformance import assert_conforms

any_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
any_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


def load(backend, op="flash_attention"):
    return KernelLoader(strict=True).load(f"{op}_{backend}")


def paged(backend):
    def attend(q, k, v):
        table, lengths = torch.zeros(1, 1, dtype=torch.int64), torch.tensor([k.shape[1]])
        return load(backend, "paged_attention")(q, k, v, table, lengths)

    return attend


@any_backend
@any_dtype
@pytest.mark.parametrize(("queries", "keys"), [(33, 33), (33, 1), (17, 97), (40, 32), (1, 33)])
def test_an_infinite_last_value_comes_out(backend, dtype, queries, keys):
    q, k, v = (torch.ones(1, length, 1, 4, dtype=dtype) for length in (queries, keys, keys))
    v[0, -1, 0, 0] = math.inf
    want = torch.tensor([math.inf, 1, 1, 1], dtype=dtype).expand_as(q)
    assert_close(load(backend)(q, k, v), want)
    if queries <= keys:
        assert_close(paged(backend)(q, k, v)[:, -1], want[:, -1])


@any_backend
@any_dtype
@pytest.mark.parametrize("queries", [1, 2, 33])
@pytest.mark.parametrize("dim", [4, 9, 21, 40, 80])
def test_a_score_of_minus_infinity_hides_its_key(backend, dtype, queries, dim):
    # Head n has the infinity in column n, so every column is tried.
    q, k, v = (torch.ones(1, length, dim, dim, dtype=dtype) for length in (queries, 35, 35))
    k[0, 0].fill_diagonal_(-math.inf)
    v[0, 0] = 100
    assert_close(load(backend)(q, k, v), q)
    assert_close(paged(backend)(q, k, v), q)


@any_backend
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_an_infinite_key_acts_as_a_very_large_one(backend, draw, softcap):
    arguments = inputs(draw, 19, 7) | {"softcap": softcap, "return_lse": True}
    arguments["q"][..., 0] = arguments["q"][..., 0].abs() + 0.1
    arguments["k"][:, 2, :, 0] = -1e30
    want = results(load(backend), with_grad(arguments, "qkv"))
    arguments["k"][:, 2, :, 0] = -math.inf
    assert_close(results(load(backend), with_grad(arguments, "qkv")), want)


@any_backend
@any_dtype
@pytest.mark.parametrize("queries", [1, 3, 33])
def test_an_infinite_gradient_of_the_keys_stays_infinite(backend, dtype, queries):
    q, k, v = (torch.ones(1, length, 1, 4, dtype=dtype) for length in (queries, 5, 5))
    v[0, 0, 0, 0] = math.inf
    (grad,) = torch.autograd.grad(load(backend)(q, k.requires_grad_(), v).sum(), k)
    assert grad[0, 0].isnan().all() and grad[0, 1:].isneginf().all()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.sampled_from([1, 3, 17, 65]), st.sampled_from([1, 2, 33, 101, 515])),
    dims=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(KERNEL_DTYPES),
    spoiled=st.sampled_from("qkv"),
    poison=st.sampled_from([math.inf, -math.inf, math.nan]),
    row=st.sampled_from([0, -1]),
    column=st.integers(0, 69),
    softcap=st.sampled_from([None, 3.0]),
)
def test_one_element_that_is_not_finite(sizes, dims, dtype, spoiled, poison, row, column, softcap):
    arguments = inputs(Draw(0, getattr(torch, dtype)), *sizes, 1, (1, 1), *dims)
    arguments[spoiled][0, row, 0, column % arguments[spoiled].shape[3]] = poison
    arguments["softcap"] = softcap
    lses = []
    for backend in ("cpu", "reference"):
        assert_conforms(f"flash_attention_{backend}", arguments, dtype)
        lse = load(backend)(**arguments, return_lse=True)[1]
        lses.append(lse.nan_to_num(1, 2, 3).masked_fill(lse.isfinite(), 0))
    assert_same(*lses)
