"""The operations of csrc/simd, one by one, in each instruction set or on the --target.

The expected values come from torch and are exact, so hardware and stand-in answer to the same.
"""

import ctypes
from pathlib import Path

import pytest
import torch

from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder.isa import supported_isas
from tests.extensions.shared.csrc.remote import KernelCrash
from tests.extensions.shared.csrc.targets import Target

OPERATIONS = ("copy", "fma", "max", "min", "sqrt", "exp", "tanh", "sum", "any", "lanes")
BF16_OPERATIONS = ("dot_pairs", "pair_neighbours", "pair_lanes")
HALVES = (torch.bfloat16, torch.float16)


class Primitives(CpuExtension):
    name = "simd_primitives"

    def sources_files(self):
        return [Path(__file__).with_name("primitives.cpp")]


def pytest_generate_tests(metafunc):
    isas = [None] if metafunc.config.getoption("--target") else supported_isas()
    metafunc.parametrize("isa", isas, scope="module")


@pytest.fixture(scope="module")
def kernel(isa, runner):
    target = runner.target if runner else Target(isa)
    path = target.build(Primitives().spec_for(target.isa))
    return NativeLibrary(path if runner else ctypes.CDLL(path)).primitive


@pytest.fixture(scope="module")
def apply(kernel):
    def call(operation, a, b=None, c=None, dtype=torch.float32):
        out = torch.empty(len(a), dtype=dtype)
        kernel(out=out, a=a, b=b, c=c, operation=(OPERATIONS + BF16_OPERATIONS).index(operation))
        return out

    return call


@pytest.fixture
def draw():
    return Draw(0, torch.float32)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_widens_exactly(apply, dtype):
    assert_same(apply("copy", every_value(dtype)), every_value(dtype).float())


@pytest.mark.parametrize("dtype", HALVES)
def test_stores_round_to_nearest_even(apply, dtype):
    values = every_value(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    around = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    edges = torch.tensor([65519.9, 65520.0, 1e30, 3.4e38, -3.4e38, 1e-45])
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([values.float(), ties, *around, edges, odd_nans])
    assert_same(apply("copy", x, dtype=dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES, torch.bool])
def test_partial_vectors_zero_the_unused_lanes(apply, dtype):
    lanes = int(apply("lanes", torch.ones(1)))
    for length in range(1, lanes + 1):
        x = torch.arange(1, 40).to(dtype)[:length]
        assert_same(apply("sum", x), x.float().sum().expand(length))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_partial_stores_leave_what_follows(kernel, dtype):
    for length in range(1, 18):
        out = torch.zeros(40, dtype=dtype)
        kernel(out=out[:length], a=torch.ones(40), operation=OPERATIONS.index("copy"))
        assert out.tolist() == [1] * length + [0] * (40 - length)


def test_any_sees_each_lane(apply):
    lanes = int(apply("lanes", torch.ones(1)))
    assert apply("any", torch.eye(lanes).flatten()).all()
    assert not apply("any", -torch.eye(lanes).flatten()).any()


def test_multiply_add_takes_its_operands_in_order(apply, draw):
    a, b, c = (draw.integers(-99, 99, 70).float() for _ in range(3))
    assert_same(apply("fma", a, b, c), a * b + c)


@pytest.mark.parametrize("name", ["max", "min"])
def test_max_and_min_keep_a_nan_in_their_second_operand(apply, draw, name):
    a, b = draw(70), draw(70).masked_fill(draw.bools(70, true=0.3), torch.nan)
    assert_same(apply(name, a, b), getattr(torch, name)(a, b))


@pytest.mark.parametrize(
    ("name", "low", "high"), [("sqrt", 1e-9, 1e9), ("exp", -20, 20), ("tanh", -12, 12)]
)
def test_functions_are_accurate_to_their_last_places(apply, isa, name, low, high):
    x = torch.cat([torch.linspace(low, high, 20001), torch.logspace(-30, 0, 2001)])
    want = getattr(torch, name)(x.double())
    units = (apply(name, x) - want) / want.abs().clamp(min=1e-300) / 2**-23
    # With no fused multiply-add, exp is as good as the half unit to which x itself is known.
    conditioning = x.abs() / 2 if (isa, name) == ("generic", "exp") else 0
    assert (units.abs() - conditioning).max() <= 4


def test_functions_at_their_limits(apply):
    x = torch.tensor([-torch.inf, -3e38, -88, 0, 89, torch.inf, torch.nan])
    assert_same(apply("exp", x), torch.tensor([0, 0, 0, 1, torch.inf, torch.inf, torch.nan]))
    assert_same(apply("tanh", x), torch.tensor([-1, -1, -1, 0, 1, 1, torch.nan]))


def test_bfloat16_pairs(apply, draw, isa, runner):
    if (isa or runner.target.isa) not in ("avx512_bf16", "amx"):
        pytest.skip("only AVX-512's bfloat16 instructions give these bits")
    a, b = draw(16), draw(16)
    neighbours = apply("pair_neighbours", a, b).view(torch.bfloat16)
    assert_same(neighbours, torch.cat([a, b]).bfloat16())
    lanes = apply("pair_lanes", a, b).view(torch.bfloat16)
    assert_same(lanes, torch.stack([a, b], 1).flatten().bfloat16())

    x, y, total = draw(64).bfloat16(), draw(64).bfloat16(), draw(32)
    got = apply("dot_pairs", x.view(torch.float32), y.view(torch.float32), total)
    products = x.float() * y.float()  # exact
    assert_same(got, total + products[1::2] + products[::2])


def test_a_stray_access_is_caught_on_a_target(kernel, runner):
    if runner is None or "-fsanitize=thread" in runner.target.flags:
        pytest.skip("needs a --target that watches memory")
    with pytest.raises(KernelCrash):
        kernel(out=torch.empty(33), a=torch.ones(32), operation=OPERATIONS.index("copy"))


@pytest.mark.parametrize(
    ("a", "reason"),
    [
        (torch.ones(1, 1, 1, 1, 4), "more than four dimensions"),
        (torch.ones(4, dtype=torch.complex64), "dtype that native kernels cannot take"),
        (torch.ones(4, device="meta"), "has no memory"),
    ],
)
def test_a_tensor_that_cannot_be_unpacked_is_refused(kernel, a, reason):
    with pytest.raises(ValueError, match=reason):
        kernel(out=torch.empty(4), a=a, operation=OPERATIONS.index("copy"))
