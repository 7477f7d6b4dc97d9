"""`linear_cpu` on every instruction set, in every layout, on each of its methods."""

import random

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.linear.samples import GRAD
from tests.support.conformance import assert_conforms

# Rows, inputs and outputs that cross each method's blocks.
SHAPES = {
    "one_row": (1, 300, 150),
    "one_pass": (7, 130, 70),
    "passes_and_parts": (35, 1100, 40),
    "long_rows": (3, 17000, 5),
    "few_outputs": (130, 300, 3),
    "two_bands": (400, 20, 70),
    "kept_sums": (390, 900, 33),
}


def laid_out(matrix, layout):
    """The same values. What lies between them is NaN, and must never be read."""
    if layout == "transposed":
        return laid_out(matrix.t(), "sliced").t()
    rows, columns = matrix.shape
    step, margin = {"plain": (1, 0), "sliced": (1, 3), "scattered": (2, 1)}[layout]
    room = matrix.new_full((rows, columns * step + margin), torch.nan)
    return room[:, margin::step].copy_(matrix)


def arguments_for(shape, dtype, x_layout="plain", layout="plain", seed=0):
    draw, (rows, inputs, outputs) = Draw(seed, getattr(torch, dtype)), shape
    x, weight = draw(rows, inputs), draw(outputs, inputs, std=inputs**-0.5)
    return dict(x=laid_out(x, x_layout), weight=laid_out(weight, layout), bias=draw(outputs))


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_method(isa, shape, dtype, layout):
    assert_conforms("linear_cpu", arguments_for(SHAPES[shape], dtype, layout=layout), dtype)


@pytest.mark.parametrize("seed", range(40))
def test_drawn_shapes_and_layouts(isa, seed):
    drawn, layouts = random.Random(seed), ["plain", "sliced", "transposed", "scattered"]
    shape = [int(most ** drawn.random()) for most in (80, 400, 200)]
    dtype = drawn.choice(KERNEL_DTYPES)
    arguments = arguments_for(shape, dtype, *drawn.choices(layouts, k=2), seed)
    assert_conforms("linear_cpu", arguments, dtype, GRAD if seed % 2 else ())


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(1, 131, 70), (6, 131, 70), (70, 131, 2), (50, 33, 50)])
def test_padding_never_meets_an_infinity(isa, shape, dtype, layout):
    arguments = arguments_for(shape, dtype, layout=layout)
    arguments["weight"][-1, -1] = arguments["weight"][0, 0] = torch.inf
    assert_conforms("linear_cpu", arguments, dtype)
    arguments = arguments_for(shape, dtype, layout=layout)
    arguments["x"][-1, -1] = -torch.inf
    assert_conforms("linear_cpu", arguments, dtype)


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("rows", [1, 4, 8, 50])
def test_long_sums_of_one_sign_stay_accurate(isa, rows, layout):
    arguments = arguments_for((rows, 16384, 20), "float32", layout=layout)
    assert_conforms("linear_cpu", {name: x.abs_() for name, x in arguments.items()}, "float32")


def test_many_dimensions_and_unaligned_memory(isa):
    draw = Draw(0, torch.float32)
    x = draw(2, 3, 1, 2, 4, 40).transpose(0, 3)
    weight = torch.frombuffer(bytearray(4 * 800 + 1), dtype=torch.float32, offset=1).view(20, 40)
    assert_conforms("linear_cpu", dict(x=x, weight=weight.copy_(draw(20, 40))), "float32", GRAD)
    assert_conforms("linear_cpu", dict(x=weight, weight=draw(50, 40)), "float32")


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("shape", [(1, 700, 900), (20, 700, 300), (500, 300, 4), (200, 200, 200)])
def test_the_same_bits_on_any_number_of_threads(shape, layout):
    linear, results = KernelLoader().load("linear_cpu"), []
    arguments = arguments_for(shape, "float32", layout=layout)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(linear(**arguments))
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weight=torch.ones(3, 5)), "weight must be"),
        (dict(bias=torch.ones(4)), "bias must be"),
        (dict(x=torch.ones(2, 4).double()), "x must be"),
    ],
)
def test_a_traced_program_checks_its_inputs(change, message):
    linear = KernelLoader().load("linear_cpu")
    given = dict(x=torch.ones(2, 4), weight=torch.ones(3, 4), bias=torch.ones(3))
    traced = torch.jit.trace(lambda x, weight, bias: linear(x, weight, bias), (*given.values(),))
    assert_close(traced(*given.values()), torch.full((2, 3), 5.0))
    with pytest.raises(RuntimeError, match=message):
        traced(*(given | change).values())
