"""`causal_conv1d`, `gated_delta_rule` and `selective_scan`, beyond their sample calls."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.ops.recurrent.samples import conv_case, delta_case, scan_case
from tests.support.conformance import assert_conforms, samples_of

CONV, DELTA, SCAN = OPS = ("causal_conv1d", "gated_delta_rule", "selective_scan")
VALUES = {CONV: "x", DELTA: "v", SCAN: "x"}
BY_TOKEN = {"x", "q", "k", "v", "g", "beta", "dt", "B", "C"}
each_op = pytest.mark.parametrize("op", OPS)
each_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])
TOKENS = st.tuples(st.integers(1, 2), st.integers(1, 40)) | st.lists(st.integers(0, 20), max_size=3)


def load(op, backend="cpu"):
    return KernelLoader(strict=True).load(f"{op}_{backend}")


def arguments(op, tokens, heads=(2, 4, 12, 20)):
    if op == CONV:
        return conv_case("call", tokens, math.prod(heads[1:]), kept=4).arguments("float32")
    return (delta_case if op == DELTA else scan_case)("call", tokens, heads).arguments("float32")


@each_op
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(TOKENS, st.integers(1, 2), st.integers(1, 3), st.integers(1, 40), st.integers(1, 40))
def test_any_shape(op, tokens, groups, sharing, keys, values):
    given = arguments(op, tokens, (groups, groups * sharing, keys, values))
    assert_conforms(f"{op}_cpu", given, "float32")


@each_op
@each_backend
def test_a_sequence_may_come_in_parts(op, backend):
    kernel, whole, parted = load(op, backend), arguments(op, (2, 90)), arguments(op, (2, 90))
    parts = [
        kernel(**parted | {name: x[:, a:b] for name, x in parted.items() if name in BY_TOKEN})
        for a, b in ((0, 67), (67, 68), (68, 71), (71, 90))
    ]
    assert_close((torch.cat(parts, 1), parted["state"]), (kernel(**whole), whole["state"]))


@each_op
@pytest.mark.parametrize("tokens", [(1, 1), (1, 20)])
def test_threads_do_not_change_the_bits(op, tokens):
    def run(threads):
        torch.set_num_threads(threads)
        given = arguments(op, tokens, (1, 11, 64, 64))
        return load(op)(**given), given["state"]

    before = torch.get_num_threads()
    try:
        assert_close(run(3), run(1), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@each_op
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_token_spoils_nothing_before_it_nor_another_sequence(op, poison):
    clean, spoiled = arguments(op, [12, 20]), arguments(op, [12, 20])
    for name in BY_TOKEN & spoiled.keys():
        spoiled[name][:, 9] = poison
    want, got = load(op)(**clean), load(op)(**spoiled)
    assert not got[:, 9].isfinite().any()
    assert torch.equal(got[:, :9], want[:, :9]) and torch.equal(got[:, 12:], want[:, 12:])


@each_op
@each_backend
@pytest.mark.parametrize("bounds", [[1, 2, 5], [0, 6, 5], [0, 2, 4], [0, 2, 9], [0, -1, 5]])
def test_bad_bounds_leave_the_state_alone(op, backend, bounds):
    given = arguments(op, [2, 3]) | {"cu_seqlens": torch.tensor(bounds)}
    with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
        load(op, backend)(**given)
    assert torch.equal(given["state"], arguments(op, [2, 3])["state"])


@each_op
def test_each_bad_tensor_is_named(op):
    good = arguments(op, (2, 3))
    for name in (name for name, value in good.items() if torch.is_tensor(value)):
        for bad in (good[name][None], good[name].long()):
            with pytest.raises((TypeError, ValueError), match=rf"^{name} has"):
                load(op)(**good | {name: bad})
    with pytest.raises(ValueError, match="state is an expanded view"):
        load(op)(**good | {"state": good["state"][:1].expand_as(good["state"])})
    with pytest.raises(ValueError, match="cu_seqlens needs a batch of 1"):
        load(op)(**good, cu_seqlens=torch.tensor([0, 3]))
    assert torch.equal(good["state"], arguments(op, (2, 3))["state"])


@each_op
@each_backend
def test_no_elements_beside_a_huge_size(op, backend):
    given = arguments(op, (0, 1))
    given |= {n: x.new_empty(0, 2**40, *x.shape[2:]) for n, x in given.items() if n in BY_TOKEN}
    assert load(op, backend)(**given).shape == given[VALUES[op]].shape


@each_op
def test_a_compiled_step_writes_the_state(op):
    kernel, eager, traced = load(op), arguments(op, (2, 1)), arguments(op, (2, 1))
    compiled = torch.compile(lambda given: kernel(**given), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close((compiled(traced), traced["state"]), (kernel(**eager), eager["state"]))


@each_op
def test_the_first_use_check_tries_a_call_of_the_same_kind(op):
    contract, samples = builtin_ops()[op]._contract(), samples_of(op)
    for case in (case for case in samples.cases if case.name != "no_tokens"):
        call = contract.bind(**case.arguments("float32"))[0]
        tried = contract.bind(**samples.probe(call).arguments("float32"))[0]
        assert {*call.features} - {"odd_state"} == {*tried.features} - {"odd_state"}, case
        assert call.limits == tried.limits, case


@each_op
def test_gradients_flow_through_the_state(op):
    given = arguments(op, (1, 3), (1, 1, 2, 2))
    given = {name: x.double() if torch.is_tensor(x) else x for name, x in given.items()}

    def run(values, first):
        state = first.clone()
        return KernelLoader().load(op)(**given | {VALUES[op]: values, "state": state}), state

    leaves = [given[name].requires_grad_() for name in (VALUES[op], "state")]
    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
