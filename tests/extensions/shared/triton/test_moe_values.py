"""`moe_dispatch` and `moe_combine` in Triton's interpreter."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader, record_calls
from kernel_loader._dispatch import ops
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.experts.samples import GRAD, mixing, routing
from tests.extensions.shared.triton.last_program import run_only_the_last_program
from tests.support.conformance import assert_conforms, samples_of
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN
]
DISPATCH, COMBINE = OPS = ("moe_dispatch", "moe_combine")


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def check(op, case, dtype="float32"):
    assert_conforms(f"{op}_triton", case.arguments(dtype), dtype, case.grad)


def layer_of_both(capacity=None):
    dispatch, combine = load(DISPATCH), load(COMBINE)

    def layer(x, ids, weights):
        rows, _, positions = dispatch(x, ids, 4, capacity)
        return combine(rows, positions, weights)

    draw = Draw(0, torch.float32)
    x, weights = draw(9, 8).requires_grad_(), draw(9, 2).requires_grad_()
    return layer, (x, draw.integers(0, 4, 9, 2), weights)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Where no launch looks at an index's values."""
    monkeypatch.setattr(
        "kernel_loader.extensions.ops.experts.triton.check_range", lambda *_, **__: None
    )


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in OPS for case in samples_of(op).cases], ids=str
)
def test_every_sample(op, case):
    for dtype in KERNEL_DTYPES:
        check(op, case, dtype)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    shape=st.tuples(st.integers(0, 40), st.integers(0, 70), st.integers(0, 5)),
    experts=st.integers(1, 9),
    capacity=st.none() | st.integers(0, 9),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_any_routing(shape, experts, capacity, dtype):
    check(DISPATCH, routing("any", *shape, experts, capacity), dtype)
    check(COMBINE, mixing("any", *shape, 5 * experts), dtype)


@pytest.mark.oldest_triton
@pytest.mark.parametrize(
    ("tokens", "experts", "capacity"), [(150, 5, None), (150, 5, 70), (50, 300, None), (9, 1025, 1)]
)
def test_many_slots_and_many_experts(tokens, experts, capacity):
    check(DISPATCH, routing("many", tokens, 8, 3, experts, capacity), "bfloat16")


@pytest.mark.oldest_triton
@pytest.mark.parametrize("width", [2100, 8203])
def test_rows_too_wide_for_one_program(width):
    check(DISPATCH, routing("wide", 2, width, 2, 3), "bfloat16")
    check(COMBINE, mixing("wide", 2, width, 2, 3), "bfloat16")


def test_the_gradient_of_the_output_may_have_any_strides():
    layer, (x, ids, weights) = layer_of_both()
    for seed in (torch.tensor(2.0).expand(9, 8), torch.arange(72.0).view(8, 9).t()):
        outputs = layer(x, ids, weights), x * weights.sum(1, keepdim=True)
        assert_close(*(torch.autograd.grad(out, (x, weights), seed) for out in outputs))


@pytest.mark.oldest_triton
@pytest.mark.parametrize("value", [3, -2, 2**40])
def test_a_bad_index_trips_an_assertion_and_touches_no_memory(value, as_on_a_gpu, monkeypatch):
    x, indices, weights = torch.ones(3, 4), torch.tensor([[0], [value], [1]]), torch.ones(3, 1)
    with pytest.raises(Exception, match="expert_ids holds an index that is out of range"):
        load(DISPATCH)(x, indices, 3)
    with pytest.raises(Exception, match="positions holds an index that is out of range"):
        load(COMBINE)(x, indices, weights)
    monkeypatch.setattr("triton.language.semantic.TritonSemantic.device_assert", lambda *_: None)
    rows, _, positions = load(DISPATCH)(x, indices, 3)
    for out in (load(COMBINE)(rows, positions, weights), load(COMBINE)(x, indices, weights)):
        assert out[:, 0].isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(("capacity", "reads"), [(None, 0), (18, 0), (3, 1)])
def test_only_a_capacity_that_may_bind_is_read_on_the_host(capacity, reads, monkeypatch):
    monkeypatch.setattr("kernel_loader.extensions.runtime.launcher.is_unobserved", lambda _: True)
    layer, inputs = layer_of_both(capacity)
    with Operators() as seen:
        layer(*inputs).sum().backward()
    assert "sort" in seen.names and len(seen.host_reads) == reads


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**31 // 23 + 1)], ids=["rows", "columns"])
def test_inputs_that_span_more_than_2_to_the_31_elements(strides):
    draw, memory = Draw(0, torch.float16), torch.empty(2**31 + 4096, dtype=torch.float16)
    x = memory.as_strided((3, 24), strides).copy_(draw(3, 24))  # other pages are never touched
    indices = torch.tensor([[2, 0], [1, 2], [0, 1]], dtype=torch.int32)
    arguments = dict(x=x, expert_ids=indices, num_experts=3)
    assert_conforms(f"{DISPATCH}_triton", arguments, "float16", ["x"])
    arguments = dict(rows=x, positions=indices, weights=draw(3, 2))
    assert_conforms(f"{COMBINE}_triton", arguments, "float16", GRAD)


def test_outputs_of_more_than_2_to_the_31_elements(monkeypatch):
    run_only_the_last_program(monkeypatch)
    row, count = Draw(0, torch.float16)(2048), 2**20 + 1
    x, ones = row.expand(count, -1).requires_grad_(), torch.ones(count, 1)
    positions = torch.arange(count)[:, None]
    out = load(COMBINE)(x, positions, 2 * ones)
    assert torch.equal(out[-1], 2 * row)
    assert torch.equal(torch.autograd.grad(out, x, x)[0][-1], 2 * row)
    monkeypatch.setattr("kernel_loader.extensions.ops.experts.triton._MOST_COUNTED_EXPERTS", 0)
    assert torch.equal(load(DISPATCH)(x, ones.long(), 2)[0][-1], row)


def test_a_layer_compiles_whole():
    layer, (x, ids, weights) = layer_of_both()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    outputs = [function(x, ids, weights) for function in (compiled, layer)]
    grads = [torch.autograd.grad(out.sin().sum(), (x, weights)) for out in outputs]
    assert_close(*zip(outputs, grads, strict=True), rtol=0, atol=0)


def test_launches_check_what_a_traced_program_gives_them():
    _, (x, ids, weights) = layer_of_both()
    with pytest.raises(ValueError, match="one row for each token"):
        torch.ops.kernel_loader.moe_dispatch(x[:2], ids, 4, None, f"{DISPATCH}_triton")
    with pytest.raises(ValueError, match="the shape of positions"):
        torch.ops.kernel_loader.moe_combine(x, ids, weights[:2], f"{COMBINE}_triton")


def test_a_patched_model_trains_on_these_kernels_and_the_fused_loss(monkeypatch, request):
    pytest.importorskip("transformers", minversion="5.27")
    from kernel_loader.integrations.transformers import patch
    from tests.support import architectures

    model = architectures.tiny("qwen3_moe", num_experts=4)
    want = architectures.gradients(model)
    ours = {f"{op}_triton" for op in (*OPS, "linear_cross_entropy")}
    monkeypatch.setenv("KERNEL_LOADER_PREFER", " ".join([*ours, "*_reference"]))
    monkeypatch.setattr("kernel_loader.integrations.transformers.experts.switch._GPUS", ("cpu",))
    ops.forget()
    request.addfinalizer(ops.forget)
    with record_calls() as calls:
        got = architectures.gradients(patch(model, fused_loss=True))
    assert ours <= set(calls.counts)
    assert (got - want).norm() <= 1e-5 * want.norm()
