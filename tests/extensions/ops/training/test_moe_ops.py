import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES
from kernel_loader.extensions.ops.experts.samples import GRAD, mixing, routing
from tests.support.conformance import assert_conforms


def load_both(backend):
    return (KernelLoader().load(f"moe_{op}_{backend}") for op in ("dispatch", "combine"))


def test_worked_example(backend):
    dispatch, combine = load_both(backend)
    x, ids = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[2, 0], [0, 2], [2, 3]])
    rows, offsets, positions = dispatch(x, ids, 4, 2)
    assert rows.flatten().tolist() == [1, 2, 1, 2, 3]
    assert offsets.tolist() == [0, 2, 2, 4, 5]
    assert positions.tolist() == [[2, 0], [1, 3], [-1, 4]]
    out = combine(rows, positions, torch.tensor([[1.0, 10.0]]).expand(3, 2))
    assert out.flatten().tolist() == [11, 22, 30]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(0, 12), st.integers(0, 70), st.integers(0, 5)),
    experts=st.integers(1, 7),
    capacity=st.none() | st.integers(0, 9),
    dtype=st.sampled_from(KERNEL_DTYPES),
    backend_name=st.sampled_from(["cpu", "reference"]),
)
def test_any_routing(shape, experts, capacity, dtype, backend_name):
    arguments = routing("any", *shape, experts, capacity).arguments(dtype)
    assert_conforms(f"moe_dispatch_{backend_name}", arguments, dtype, ("x",))
    arguments = mixing("any", *shape, 3 * experts).arguments(dtype)
    assert_conforms(f"moe_combine_{backend_name}", arguments, dtype, GRAD)


def test_a_layer_trains_as_its_dense_form(backend):
    dispatch, combine = load_both(backend)
    x, experts = torch.randn(9, 6, requires_grad=True), torch.randn(4, 6, 6, requires_grad=True)
    weights, ids = x[:, :4].softmax(-1).topk(2)
    rows, offsets, positions = dispatch(x, ids, 4)
    parts = rows.tensor_split(offsets[1:-1])
    out = combine(
        torch.cat([p @ e for p, e in zip(parts, experts, strict=True)]), positions, weights
    )
    dense = torch.einsum("tc,tkcd,tk->td", x, experts[ids], weights)
    assert_close(out, dense)
    grads = [torch.autograd.grad(y.sum(), (x, experts), retain_graph=True) for y in (out, dense)]
    assert_close(*grads)


@pytest.mark.parametrize("value", [3, -2, 2**40])
def test_index_out_of_range_is_an_error(value, backend):
    dispatch, combine = load_both(backend)
    x, indices = torch.ones(3, 4), torch.tensor([[0], [value], [1]])
    with pytest.raises(ValueError, match=f"expert_ids holds {value}, .* from 0 to 2"):
        dispatch(x, indices, 3)
    with pytest.raises(ValueError, match=f"positions holds {value}, .* from 0 to 2, or -1"):
        combine(x, indices, torch.ones(3, 1))


X, IDS = torch.ones(3, 4), torch.zeros(3, 2, dtype=torch.long)


@pytest.mark.parametrize(
    ("op", "args", "error", "message"),
    [
        ("dispatch", (X[0], IDS, 2), ValueError, r"x has shape \(4,\)"),
        ("dispatch", (X, IDS[:2], 2), ValueError, r"expert_ids .* must be \(3, choices\)"),
        ("dispatch", (X, IDS.float(), 2), TypeError, "expert_ids has dtype float32"),
        ("dispatch", (X, IDS, 0), ValueError, "num_experts is 0"),
        ("dispatch", (X, IDS, 2, -1), ValueError, "capacity is -1"),
        ("dispatch", (X, IDS, 2, 1.5), TypeError, "capacity must be an integer"),
        ("combine", (X[0], IDS, IDS.float()), ValueError, "rows has shape"),
        ("combine", (X, IDS[0], IDS[0].float()), ValueError, "positions has shape"),
        ("combine", (X, IDS, X), ValueError, r"weights has shape \(3, 4\)"),
        ("combine", (X, IDS, IDS), TypeError, "weights has dtype int64"),
    ],
)
def test_bad_input(op, args, error, message):
    with pytest.raises(error, match=message):
        KernelLoader().load(f"moe_{op}")(*args)


@pytest.mark.filterwarnings("ignore:.*deprecated", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("traced_tokens", [0, 2])
def test_a_trace_keeps_no_size(traced_tokens, backend):
    dispatch, combine = load_both(backend)

    def layer(x, ids, weights):
        rows, offsets, positions = dispatch(x, ids, 2, capacity=4)
        return offsets, positions, combine(rows, positions, weights)

    inputs = torch.arange(1.0, 7)[:, None], torch.zeros(6, 1).long(), torch.full((6, 1), 10.0)
    traced = torch.jit.trace(layer, tuple(tensor[:traced_tokens] for tensor in inputs))
    offsets, positions, out = traced(*inputs)
    assert offsets.tolist() == [0, 4, 4]
    assert positions.flatten().tolist() == [0, 1, 2, 3, -1, -1]
    assert out.flatten().tolist() == [10, 20, 30, 40, 0, 0]


def test_a_capacity_beyond_64_bits_drops_nothing(backend):
    dispatch, _ = load_both(backend)
    assert dispatch(X, IDS, 2, 2**70)[2].flatten().tolist() == [0, 1, 2, 3, 4, 5]
