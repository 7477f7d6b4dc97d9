import sys
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader, NoKernelError
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.ops.linear.samples import GRAD, layer
from kernel_loader.extensions.shared.products import host, onednn
from kernel_loader.op_builder.isa import architecture
from tests.support.conformance import assert_conforms

needs_onednn = pytest.mark.skipif(
    architecture() != "x86_64" or host.onednn_problem() is not None, reason="no oneDNN for this CPU"
)
both_backends = pytest.mark.parametrize(
    "name", ["linear_cpu", pytest.param("linear_onednn", marks=needs_onednn)]
)
AMD_AVX512 = host.Host(slow_float32=True, slow_halves=("float16",))
AVX2 = host.Host(slow_float32=False, slow_halves=("bfloat16", "float16"))
INTEL_AMX = host.Host(slow_float32=False, slow_halves=())
ARM = host.Host(slow_float32=False, slow_halves=("float16",), has_avx2=False)
WITHOUT_OURS = KernelLoader(strict=True, disable=["linear_cpu"])


@pytest.fixture(autouse=True)
def no_shapes_seen(monkeypatch):
    """Otherwise earlier tests could leave every product here to torch."""
    monkeypatch.setattr(onednn, "_shapes_by_size", defaultdict(set))


@needs_onednn
@pytest.mark.parametrize(
    ("cpu", "dtype", "rows", "expected"),
    [
        (AMD_AVX512, torch.float32, 256, "onednn"),
        (AMD_AVX512, torch.float32, 1, "reference"),
        (AMD_AVX512, torch.bfloat16, 256, "reference"),
        (AMD_AVX512, torch.float64, 256, "reference"),
        (AVX2, torch.float32, 256, "reference"),
        (AVX2, torch.bfloat16, 16, "onednn"),
        (AVX2, torch.bfloat16, 1, "reference"),
        (INTEL_AMX, torch.float32, 256, "reference"),
        (INTEL_AMX, torch.float16, 256, "reference"),
    ],
)
def test_onednn_serves_only_where_it_wins(cpu, dtype, rows, expected, monkeypatch):
    monkeypatch.setattr(host, "this_host", lambda: cpu)
    x, weight = torch.empty(rows, 512, dtype=dtype), torch.empty(512, 512, dtype=dtype)
    assert WITHOUT_OURS.load("linear").select(x, weight) == f"linear_{expected}"


@pytest.mark.parametrize(
    ("cpu", "dtype", "shape", "expected"),
    [
        (AMD_AVX512, torch.float32, (1, 512, 512), "cpu"),
        (AMD_AVX512, torch.float32, (256, 512, 512), "cpu"),
        (AMD_AVX512, torch.float32, (4, 16, 2048), "reference"),
        (AMD_AVX512, torch.bfloat16, (256, 512, 512), "cpu"),
        (AMD_AVX512, torch.bfloat16, (256, 16, 2048), "reference"),
        (AVX2, torch.float32, (64, 512, 512), "cpu"),
        (AVX2, torch.bfloat16, (256, 16, 2048), "cpu"),
        (INTEL_AMX, torch.float32, (256, 512, 512), "reference"),
        (INTEL_AMX, torch.bfloat16, (4, 512, 512), "cpu"),
        (INTEL_AMX, torch.bfloat16, (64, 512, 512), "reference"),
        (ARM, torch.bfloat16, (4, 512, 512), "cpu"),
        (ARM, torch.bfloat16, (64, 512, 512), "reference"),
        (ARM, torch.float16, (64, 512, 512), "cpu"),
    ],
)
def test_torch_serves_where_it_is_faster(cpu, dtype, shape, expected, monkeypatch):
    monkeypatch.setattr(host, "this_host", lambda: cpu)
    monkeypatch.setitem(vars(this_machine()), "has_matrix_units", cpu is INTEL_AMX)
    x, weight = (torch.empty(rows, shape[1], dtype=dtype) for rows in shape[::2])
    assert KernelLoader(strict=True).load("linear").select(x, weight) == f"linear_{expected}"


@needs_onednn
def test_another_entry_point_falls_back(monkeypatch):
    monkeypatch.setattr(host, "this_host", lambda: AMD_AVX512)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", torch.ops.aten.linear)
    x = torch.empty(256, 256)
    assert WITHOUT_OURS.load("linear").select(x, x) == "linear_reference"
    with pytest.raises(NoKernelError, match=r"has no mkldnn\._linear_pointwise"):
        KernelLoader().load("linear_onednn")


@needs_onednn
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.integers(0, 9), max_size=3),
    inputs=st.integers(0, 70),
    outputs=st.integers(0, 40),
    bias=st.booleans(),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_any_shape(rows, inputs, outputs, bias, dtype):
    arguments = layer("any", tuple(rows), inputs, outputs, bias).arguments(dtype)
    assert_conforms("linear_onednn", arguments, dtype, GRAD)


@needs_onednn
def test_half_weight_is_widened_in_blocks(monkeypatch):
    monkeypatch.setattr(onednn, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(onednn, "_LEAST_BLOCK_ROWS", 4)
    arguments = layer("blocks", (2, 5), 9, 11).arguments("bfloat16")
    assert_conforms("linear_onednn", arguments, "bfloat16", GRAD)


@both_backends
def test_second_derivative_and_in_place_activation(name):
    def penalty_gradient(linear):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (5, 4)])
        (grad,) = torch.autograd.grad(linear(x, weight).tanh_().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, weight))

    got = penalty_gradient(KernelLoader().load(name))
    assert_close(got, penalty_gradient(torch.nn.functional.linear))


@needs_onednn
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_onednn_meets_a_bounded_number_of_shapes(dtype, monkeypatch):
    linear, entry = KernelLoader().load("linear_onednn"), torch.ops.mkldnn._linear_pointwise.default
    assert_conforms("linear_onednn", layer("checked", (2,), 3, 5).arguments(dtype), dtype, GRAD)
    met = []

    def recording(x, weight, *others):
        met.append((x.shape, weight.shape))
        return entry(x, weight, *others)

    recording._schema = entry._schema
    monkeypatch.setattr(torch.ops.mkldnn._linear_pointwise, "default", recording)
    for rows in range(1, 101):
        arguments = layer("rising", (rows,), 3, 5).arguments(dtype)
        assert_conforms("linear_onednn", arguments, dtype, GRAD)
    assert 32 < len(set(met)) <= 64

    met.clear()
    for rows, width in [(1, 3), (100, 3), (64, 4096)]:
        linear(**layer("again", (rows,), width, 5).arguments(dtype))
    assert [x[0] for x, _ in met] == [1, 64]  # a known shape, and the first of a larger size


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(2,), (2, 2)])
def test_a_vectorized_jacobian_is_torchs(name, rows, dtype):
    inputs = tuple(torch.randn(shape, dtype=dtype) for shape in [(*rows, 3), (4, 3), (4,)])
    got, want = (
        torch.autograd.functional.jacobian(linear, inputs, vectorize=True)
        for linear in (KernelLoader().load(name), torch.nn.functional.linear)
    )
    assert_close(got, want)


@both_backends
def test_sees_a_weight_that_changed_in_place(name):
    linear, x, weight = KernelLoader().load(name), torch.randn(8, 8), torch.randn(8, 8)
    before = linear(x, weight)
    assert_close(linear(x, weight.mul_(2)), 2 * before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(x=torch.ones(2, 5)), ValueError, "x has shape .* last size must be 4"),
        (dict(x=torch.ones(())), ValueError, "x has shape"),
        (dict(x=torch.ones(2, 4).long()), TypeError, "x has dtype int64"),
        (dict(weight=torch.ones(4)), ValueError, r"must be \(outputs, inputs\)"),
        (dict(weight=torch.ones(3, 4).half()), TypeError, "weight has dtype float16"),
        (dict(bias=torch.ones(4)), ValueError, r"bias has shape \(4,\); it must be \(3,\)"),
        (dict(bias=1.0), TypeError, "bias must be a tensor"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        KernelLoader().load("linear")(**dict(x=torch.ones(2, 4), weight=torch.ones(3, 4)) | change)


def test_one_row_goes_from_its_plan_to_the_kernel():
    linear, x, weight = KernelLoader().load("linear"), torch.randn(1, 8), torch.randn(4, 8)
    linear(x, weight, weight[:, 0])
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        linear(x, weight, weight[:, 0])
    finally:
        sys.setprofile(None)
    assert entered[entered.index("linear") :] == ["linear", "forward"]


@needs_onednn
@pytest.mark.parametrize("trained", [0, 1])
def test_an_operand_is_saved_only_for_the_others_gradient(trained):
    operands = [torch.randn(2, 8), torch.randn(4, 8)]
    operands[trained].requires_grad_()
    out = KernelLoader().load("linear_onednn")(*operands)
    saved = out.grad_fn.saved_tensors
    assert [t.shape for t in saved if t is not None] == [operands[1 - trained].shape]
