"""`grouped_linear` in Triton's interpreter."""

import pytest
import torch

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.ops.experts.grouped.samples import experts, textbook
from tests.extensions.shared.triton.watching import Launches, Touched, poison_new_memory
from tests.support.accelerator import waits
from tests.support.conformance import samples_of
from tests.support.planes import in_planes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted", "as_on_a_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN
]
GATE = dict(activation="gelu_tanh", gated=True)
CASES = [
    *(case for case in samples_of("grouped_linear").cases if case.name != "gated"),  # a slow one
    experts("decoding", [1, 0, 0, 1], 288, 64, "mxfp4", bias=True, spare=1, **GATE),
    experts("decoding_floats", [0, 2, 0], 70, 6, bias=True, **GATE),
    experts("prompt", [70, 3], 256, 64, "q6_k", bias=True, spare=2, **GATE),
    experts("half_a_step", [40], 32, 32, "q4_0"),
    experts("many_experts", [1, *[0] * 126, 1, 0, 1], 8, 3, spare=1),
    experts("many_experts_and_rows", [17, *[0] * 126, 32, 0, 90], 8, 1, spare=1),
]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    poison_new_memory(monkeypatch)
    with in_planes():
        yield


def load():
    return KernelLoader(strict=True).load("grouped_linear_triton")


def exact(x, weight, offsets, **others):
    """The samples' own formula allows for the CPU's rounding of x, which a GPU does not need."""
    if isinstance(weight, QuantizedWeight):
        values = weight.dequantize().to(x.dtype)
        weight = values.unflatten(0, (len(offsets) - 1, len(values) // (len(offsets) - 1)))
    return textbook(x, weight, offsets, **others)


def check(case, dtype, grad=()):
    with Touched() as touched:
        assert not mismatches(load(), exact, with_grad(case.arguments(dtype), grad), dtype)
    assert not (touched.outside or touched.racing or touched.failed_assertions)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case):
    check(case, "float16" if CASES.index(case) % 2 else "bfloat16")


@pytest.mark.oldest_triton
@pytest.mark.parametrize(("format", "dtype"), [(None, "float32"), ("q4_1", "bfloat16")])
def test_gradients(format, dtype):
    case = experts("training", [3, 0, 1], 32, 64 if format else 4, format, True, 1, **GATE)
    check(case, dtype, case.grad)


def test_one_launch_serves_any_offsets_with_no_wait():
    arguments, kernel = experts("graph", [4, 0, 1], 64, 32, "q4_0").arguments("float16"), load()
    with Launches(run=False) as launches, waits() as waited:
        out = kernel(**arguments)
    assert ([*launches.grids], waited) == (["multiply_groups"], [])
    arguments["offsets"].copy_(torch.tensor([0, 1, 3, 4]))
    launches.replay()
    assert not mismatches(lambda **_: out, exact, arguments, "float16")


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("offsets", [[0, 2, 1], [1, 1, 2], [0, -9, 2], [0, 1, 2**32 + 1]])
def test_bad_offsets_fail_on_the_device_and_stay_in_their_tensors(rows, offsets):
    arguments = experts("bad", [1, rows - 1], 8, 4).arguments("float16")
    with Touched() as touched:
        load()(**arguments | {"offsets": torch.tensor(offsets)})
    assert touched.failed_assertions
    assert not touched.outside


@pytest.mark.parametrize("counts", [[1, 0, 0, 1], [9, 0], [300]])
def test_the_first_use_check_has_the_tile_of_the_call(counts):
    from kernel_loader.extensions.ops.experts import GROUPED_LINEAR

    def limits(case):
        return GROUPED_LINEAR._contract().bind(**case.arguments("float16"))[0]

    call = limits(experts("call", counts, 96, 128, "q5_0", **GATE))
    assert call.limit("methods")
    assert [limits(case).limits for case in samples_of("grouped_linear").probe(call)] == [
        call.limits
    ]
