"""What the references cost off the CPU, and when they serve there. Meta tensors stand in."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader._dispatch.ranking import rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw, GpuBenchmark
from kernel_loader.extensions.core.checking.row_samples import not_finite
from kernel_loader.extensions.ops import norms
from kernel_loader.extensions.ops.norms.contract import rms_norm
from kernel_loader.extensions.ops.rotary.contract import _turned
from tests.extensions.ops.rows.calls import each_op, load, random_arguments
from tests.support import machines
from tests.support.conformance import assert_conforms, samples_of
from tests.support.disguise import GpuFunctions, on
from tests.support.operators import Operators

SOFTMAX = "scaled_masked_softmax"


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


X, OTHER = meta(8, 16, 256, 256, grad=True), meta(8, 16, 256, 256, grad=True)
WEIGHT, KEPT = meta(256, grad=True), meta(8, 1, 1, 256, dtype=torch.bool)


def rotate_halves(x, cos, sin):
    width = 2 * cos.shape[-1]
    a, b = (x if width == 256 else x[..., :width]).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    rest = [] if width == 256 else [x[..., width:]]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, *rest], -1).to(x.dtype)


def rotate_neighbours(x, cos, sin, _):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def softmax(x, mask, scale, causal=False):
    x = x * scale
    if mask is not None:
        x = x.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else x + mask
    if causal:
        x = x.masked_fill(meta(256, 256, dtype=torch.bool), -math.inf)
    return x.softmax(-1)


def add_rms_norm(x, residual, weight):
    return F.rms_norm(total := x + residual, (256,), weight, 1e-6), total


PLAIN_FORMS = [
    ("layer_norm", (X, WEIGHT, WEIGHT), lambda x, *affine: F.layer_norm(x, (256,), *affine)),
    ("rms_norm", (X, WEIGHT), lambda x, weight: F.rms_norm(x, (256,), weight, 1e-6)),
    ("add_rms_norm", (X, OTHER, WEIGHT), add_rms_norm),
    ("silu_and_mul", (X, OTHER), lambda gate, up: F.silu(gate) * up),
    ("gelu_and_mul", (X, OTHER), lambda gate, up: F.gelu(gate) * up),
    ("rotary_embedding", (X, *[meta(16, 128)] * 2), rotate_halves),
    ("rotary_embedding", (X, *[meta(16, 32)] * 2), rotate_halves),
    ("rotary_embedding", (X, *[meta(16, 128, dtype=torch.float32)] * 2), rotate_halves),
    ("rotary_embedding", (X, *[meta(16, 128)] * 2, True), rotate_neighbours),
    (SOFTMAX, (X, None, 0.5, True), softmax),
    (SOFTMAX, (X, KEPT, 0.5), softmax),
    (SOFTMAX, (X, KEPT, 0.5, True), softmax),
    (SOFTMAX, (X, None, 0.5), softmax),
    (SOFTMAX, (X, meta(16, 256, 256, grad=True), 0.5), softmax),
]


def costs(function, args):
    with Operators() as forward:
        outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    with Operators() as backward:
        leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
        torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])
    return forward, backward


@pytest.mark.parametrize(("op", "args", "plain"), PLAIN_FORMS)
def test_a_reference_writes_no_more_than_the_plain_form(op, args, plain, monkeypatch):
    monkeypatch.setattr(
        "kernel_loader.extensions.ops.softmax.in_torch.is_unobserved", lambda _: True
    )
    (forward, backward), (plain_forward, plain_backward) = (
        costs(function, args) for function in (load(op, "reference"), plain)
    )
    small = X.nbytes / 20  # for tables, masks and one column
    # With no bool mask, the plain form's backward has no pass that clears an empty row.
    clearing = X.nbytes * (op == SOFTMAX and args[1] is not KEPT and len(args) == 3)
    assert forward.written <= plain_forward.written + small
    assert backward.written <= plain_backward.written + small + clearing
    assert forward.largest <= plain_forward.largest
    assert not forward.host_reads and not backward.host_reads
    if op not in (SOFTMAX, "rotary_embedding"):
        assert (forward.names, backward.names) == (plain_forward.names, plain_backward.names)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_rotary_of_accelerators_is_accurate(dtype):
    samples = samples_of("rotary_embedding")
    for case in samples.cases:
        arguments = with_grad(case.arguments(dtype), case.grad)
        assert not mismatches(_turned, samples.formula, arguments, dtype), case


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(data=st.data(), dtype=st.sampled_from(KERNEL_DTYPES), seed=st.integers(0, 1000))
def test_the_softmax_reference_on_any_shape_and_mask(data, dtype, seed):
    arguments = random_arguments(SOFTMAX, data, Draw(seed, getattr(torch, dtype)))
    floats = ["x"] if arguments["mask"].dtype == torch.bool else ["x", "mask"]
    assert_conforms(f"{SOFTMAX}_reference", arguments, dtype, floats)


@pytest.mark.parametrize("mask", [None, torch.tensor(False), torch.tensor(-math.inf)])
@pytest.mark.parametrize("width", [1, 5])
def test_an_empty_softmax_row_ignores_its_gradient(mask, width):
    x = torch.full((2, width), -math.inf if mask is None else 1.0, requires_grad=True)
    before, out = x.detach().clone(), load(SOFTMAX, "reference")(x, mask)
    out.backward(torch.full_like(out, math.inf))
    assert not out.any() and not x.grad.any() and torch.equal(x, before)


def test_the_softmax_reference_has_a_second_derivative():
    x, mask = Draw(0, torch.float64)(2, 5, 3)
    mask[3, 0], mask[4] = -math.inf, -math.inf
    kernel = load(SOFTMAX, "reference")
    leaves = x.requires_grad_(), mask.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, mask: kernel(x, mask, 0.7, True), leaves)


def first_choice(op, device, features=(), dtype="bfloat16", size=None):
    host = machines.machine(device, packages={"triton": "3.7.1"})
    call = Call("cuda", 0, dtype, features, size=size)
    verdicts = rank(REGISTRY.extensions(op), Settings(), host, call)
    return next(v.extension.name for v in verdicts if not v.refusals).removeprefix(f"{op}_")


@each_op
@pytest.mark.parametrize("fused", [False, True])
def test_triton_ranks_first_unless_torch_has_one_kernel(op, fused, monkeypatch):
    monkeypatch.setattr(norms, "_torch_fuses_rms_norm", lambda: fused)
    expected = "reference" if op == "layer_norm" or (op == "rms_norm" and fused) else "triton"
    for device in (machines.A100, machines.MI300):
        assert first_choice(op, device, ("backward",)) == expected
    assert first_choice(op, machines.T4) == "reference"
    assert first_choice(op, machines.A100, dtype="float64") == "reference"
    if op.endswith("norm"):
        assert first_choice(op, machines.A100, ("mixed_dtypes",)) == "triton"


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_a_large_norm_with_no_gradient_goes_to_triton(op, monkeypatch):
    monkeypatch.setattr(norms, "_torch_fuses_rms_norm", lambda: True)
    assert first_choice(op, machines.H100, size="large") == "triton"
    assert first_choice(op, machines.H100, ("backward",), size="large") == "reference"
    smaller = "triton" if op == "rms_norm" else "reference"
    assert first_choice(op, machines.H100, size="medium") == smaller


def cuda_rms_norm(x, shape, weight, eps):
    """Where it cannot load four elements at once, it finds the mean and the variance first."""
    offsets = (tensor.storage_offset() for tensor in (x, weight) if tensor is not None)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(-1, keepdim=True)
    if x.dtype == torch.float64 or any(count % 4 for count in (*shape, *offsets)):
        mean = wide.mean(-1, keepdim=True)
        squares = (wide - mean).square().mean(-1, keepdim=True) + mean.square()
    return (wide * (squares + eps).rsqrt() * (1 if weight is None else weight)).to(x.dtype)


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, "float64"])
@pytest.mark.parametrize(("width", "shifted"), [(37, ""), (36, ""), (36, "x"), (36, "weight")])
def test_an_infinity_does_not_spoil_its_row_of_rms_norm_on_a_gpu(dtype, width, shifted):
    def on_a_gpu(x, weight):
        with GpuFunctions({torch.rms_norm: cuda_rms_norm}):
            return rms_norm(on("cuda", x), on("cuda", weight)).as_subclass(torch.Tensor)

    draw = Draw(0, getattr(torch, dtype))
    arguments = {"x": not_finite(draw)[:, :width].contiguous(), "weight": draw(width)}
    if shifted:
        x = arguments[shifted]
        arguments[shifted] = torch.cat([draw(1), x.flatten()])[1:].view_as(x)
    assert not mismatches(on_a_gpu, samples_of("rms_norm").formula, arguments, dtype)


@each_op
def test_the_gpu_rows_eager_rival_computes_the_op(op):
    rows = {row.group: row for row in samples_of(op).benchmarks if isinstance(row, GpuBenchmark)}
    assert [*rows] == ["gpu", "gpu-backward", "gpu-host"]
    arguments = rows["gpu-host"].case.arguments("float32")
    assert_close(rows["gpu-host"].rivals["eager"](**arguments)(), load(op)(**arguments))
