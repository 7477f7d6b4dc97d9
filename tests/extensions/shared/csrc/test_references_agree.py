"""Our kernels and the references put infinity and NaN in the same places."""

import math

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader
from tests.support.conformance import samples_of

# The rows of these cases end within a vector.
CASES = {
    "layer_norm": "odd_length",
    "rms_norm": "odd_length",
    "add_rms_norm": "odd_length",
    "silu_and_mul": "odd_length",
    "gelu_and_mul": "odd_length",
    "scaled_masked_softmax": "additive",
    "rotary_embedding": "partial",
    "cross_entropy": "smoothed_sum",
}
any_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


def load(op, backend):
    return KernelLoader(strict=True).load(f"{op}_{backend}")


def kinds(result):
    """0 for what is finite, and a number of its own for NaN and each infinity."""
    outputs = result if isinstance(result, tuple) else (result,)
    return [x.nan_to_num(1, 2, 3).masked_fill(x.isfinite(), 0).tolist() for x in outputs]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", CASES)
def test_one_element_that_is_not_finite(op, dtype):
    (case,) = (case for case in samples_of(op).cases if case.name == CASES[op])
    kernel, reference, clean = load(op, "cpu"), load(op, "reference"), case.arguments(dtype)
    for name, tensor in clean.items():
        if not (torch.is_tensor(tensor) and tensor.is_floating_point()):
            continue
        for place in (0, tensor.numel() // 2, -1):
            for poison in (math.nan, math.inf, -math.inf):
                arguments = clean | {name: tensor.clone()}
                arguments[name].view(-1)[place] = poison
                got, want = kinds(kernel(**arguments)), kinds(reference(**arguments))
                assert got == want, (name, place, poison)


@any_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_passes_on_the_largest_values(backend, dtype, approximate):
    gate = torch.tensor([math.inf, torch.finfo(dtype).max, 1e20, 11], dtype=dtype).repeat(9)
    out = load("gelu_and_mul", backend)(gate, torch.ones_like(gate), approximate)
    assert torch.equal(out, gate)


@any_backend
def test_a_softmax_row_with_nothing_left_has_no_gradient_under_a_logarithm(backend):
    x = torch.zeros(2, 37, requires_grad=True)
    weights = load("scaled_masked_softmax", backend)(x, torch.tensor([[False], [True]]))
    weights.log().sum().backward()
    assert not x.grad[0].any()
    assert_close(x.grad[1], torch.zeros(37))


@any_backend
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_an_ignored_token_has_no_effect(op, backend, poison):
    def results(rows):
        leaves = [rows, *([torch.eye(5)] if op == "linear_cross_entropy" else [])]
        loss = load(op, backend)(*(x.requires_grad_() for x in leaves), torch.tensor([1, -100, 3]))
        return loss, torch.autograd.grad(loss, leaves)

    rows = torch.linspace(-1, 1, 15).view(3, 5)
    assert_close(results(rows.index_fill(0, torch.tensor(1), poison)), results(rows))
