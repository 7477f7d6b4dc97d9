import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES
from kernel_loader.extensions.ops.experts.grouped.samples import experts, textbook
from tests.support.conformance import assert_conforms


def load(backend):
    return KernelLoader().load(f"grouped_linear_{backend}")


def test_worked_example(backend):
    x, weight = torch.tensor([[1.0], [2.0], [3.0], [4.0]]), torch.arange(6.0).view(3, 2, 1)
    offsets = torch.tensor([0, 1, 1, 3])
    assert load(backend)(x, weight, offsets).tolist() == [[0, 1], [8, 10], [12, 15], [0, 0]]
    assert load(backend)(x, weight, offsets, gated=True).tolist() == [[0], [80], [180], [0]]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 2, 7, 33]), min_size=1, max_size=6),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    format=st.sampled_from([None, "q8_0", "q4_1", "mxfp4"]),
    flags=st.fixed_dictionaries({"bias": st.booleans(), "gated": st.booleans()}),
    activation=st.sampled_from([None, "silu"]),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_any_experts(counts, sizes, format, flags, activation, dtype):
    unit = 32 if format else 19
    inputs, outputs = unit * sizes[0], 2 * unit * sizes[1]
    case = experts("any", counts, inputs, outputs, format, activation=activation, **flags)
    assert_conforms("grouped_linear_cpu", case.arguments(dtype), dtype, case.grad)


@pytest.mark.parametrize("format", [None, "q4_0"])
@pytest.mark.parametrize("counts", [[1, 0, 1], [1] * 13, [70, 2, 0, 9, 1, 1, 3, 5, 8]], ids=len)
def test_threads_do_not_change_the_bits(counts, format):
    case = experts("threads", counts, 256, 448, format, bias=True, activation="silu", gated=True)
    arguments, before, found = case.arguments("float32"), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            found.append(load("cpu")(**arguments))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_second_derivatives():
    case = experts("twice", [2, 0, 3], 5, 6, bias=True, spare=1, activation="silu", gated=True)

    def derivatives(function, dtype):
        arguments = case.arguments(dtype)
        leaves = [arguments[name].requires_grad_() for name in case.grad]
        firsts = torch.autograd.grad(function(**arguments).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(first.sin().sum() for first in firsts), leaves)

    got, want = derivatives(load("cpu"), "float32"), derivatives(textbook, "float64")
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 2, 1], [0, 1, 4], [0, -1, 3], [0, 2**62, 3]])
def test_bad_offsets(backend, offsets):
    with pytest.raises(ValueError, match="offsets must rise from 0"):
        load(backend)(torch.ones(3, 4), torch.ones(2, 5, 4), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(32)}, "x has shape"),
        ({"offsets": torch.tensor([0])}, "offsets has shape"),
        ({"offsets": torch.ones(3)}, "offsets"),
        ({"weight": torch.ones(3, 5, 32)}, r"it must be \(2, outputs, 32\)"),
        ({"weight": QuantizedWeight.quantize(torch.ones(96, 32))}, "the same multiple of 32"),
        ({"weight": [torch.ones(5, 32)]}, "must be a tensor or a QuantizedWeight"),
        ({"bias": torch.ones(5)}, r"it must be \(2, 5\)"),
        ({"gated": True}, "gated needs an even number"),
    ],
)
def test_bad_arguments(changes, message):
    good = dict(x=torch.ones(3, 32), weight=torch.ones(2, 5, 32), offsets=torch.tensor([0, 1, 3]))
    with pytest.raises((TypeError, ValueError), match=message):
        load("cpu")(**good | changes)
