"""What the steps' references cost on each kind of device, and who is ranked above them."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader
from kernel_loader._cli.measuring.agreement import disagreement, observe
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, GpuBenchmark
from kernel_loader.extensions.ops.optimizers import benchmarks, fused, widened
from kernel_loader.extensions.ops.optimizers.cases import list_case, with_device_settings
from tests.support.conformance import assert_conforms, samples_of
from tests.support.operators import Operators

ADAM = dict(step=2, lr=0.1, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)
MOMENTS = ("exp_avgs", "exp_avg_sqs")
STEPS = {
    "adam_step": (MOMENTS, ADAM | dict(decoupled_weight_decay=True)),
    "sgd_step": (("momentum_buffers",), dict(lr=0.1, momentum=0.9)),
    "lamb_step": (MOMENTS, ADAM),
}
each_step = pytest.mark.parametrize("op", STEPS)


def arguments_of(op, dtype, count=3, masters=False, device="cpu", **changes):
    states, usual = STEPS[op]
    case = list_case("any", [(3, 5)] * count, states, masters, **usual | changes)
    return case.arguments(dtype, device)


def operators(op, arguments):
    with Operators() as seen:
        KernelLoader().load(f"{op}_reference")(**arguments)
    assert not seen.host_reads
    return seen


@pytest.fixture
def as_on_cuda(monkeypatch):
    """The CPU's fused SGD is right in half types on tensors as small as these."""
    monkeypatch.setitem(fused._TAKE_HALF, fused.SGD, ("cpu",))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("op", "names"),
    [("adam_step", ["new_full", "_fused_adamw_"]), ("sgd_step", ["_fused_sgd_"])],
)
def test_a_step_in_one_dtype_is_torchs_fused_kernel(op, names, dtype, as_on_cuda):
    arguments = arguments_of(op, dtype, maximize=True)
    assert_conforms(f"{op}_reference", arguments, dtype)
    assert operators(op, arguments).names == names
    transposed = {k: [x.t() for x in v] if isinstance(v, list) else v for k, v in arguments.items()}
    assert operators(op, transposed).names == names


@pytest.mark.parametrize("op", ["adam_step", "sgd_step"])
def test_masters_go_through_the_fused_kernel(op):
    names = operators(op, arguments_of(op, "bfloat16", masters=True)).names
    on_lists = [name for name in names if name.startswith(("_fused", "_foreach"))]
    kernel = "_fused_sgd_" if op == "sgd_step" else "_fused_adamw_"
    assert on_lists == ["_foreach_copy_", kernel, "_foreach_copy_"]
    assert len(names) <= 5 + 3 * 3  # three for each tensor, to follow changed weights


def test_lamb_has_one_operator_for_each_tensor():
    few, many = (
        operators("lamb_step", arguments_of("lamb_step", "bfloat16", count, device="meta")).names
        for count in (2, 12)
    )
    assert len(many) - len(few) == many.count("addcmul_") - 2 == 10
    assert "_fused_adam_" in operators("lamb_step", arguments_of("lamb_step", "float32")).names


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", ["adam_step", "sgd_step"])
def test_with_no_fused_kernel_it_does_no_more_than_torch(op, dtype):
    arguments = arguments_of(op, dtype, device="meta")
    for param, grad in zip(arguments["params"], arguments["grads"], strict=True):
        param.grad = grad
    kind, momentum = (
        (torch.optim.AdamW, {}) if op == "adam_step" else (torch.optim.SGD, STEPS[op][1])
    )
    stock = kind(arguments["params"], foreach=True, **momentum)
    stock.step()
    with Operators() as theirs:
        stock.step()
    ours = operators(op, arguments)
    assert all(name.startswith("_foreach") for name in ours.names)
    assert len(ours.names) <= sum(name.startswith("_foreach") for name in theirs.names)
    assert ours.written <= theirs.written


@each_step
def test_every_sample_with_no_fused_kernel(op, monkeypatch):
    monkeypatch.setattr(fused, "_DISPATCH_KEYS", {})
    for case in samples_of(op).cases:
        for dtype in () if case.name == "many" else case.dtypes:
            assert_conforms(f"{op}_reference", case.arguments(dtype), dtype)


@each_step
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    sizes=st.lists(st.sampled_from([0, 17, 40, 100]), min_size=1, max_size=5),
    masters=st.booleans(),
    has_fused=st.booleans(),
    names=st.sets(st.sampled_from(["device_steps", "device_lr", "device_grad_scale", "found_inf"])),
)
def test_batches_of_any_lists(op, sizes, masters, has_fused, names, monkeypatch):
    monkeypatch.setattr(widened, "_BATCH_ELEMENTS", 64)
    monkeypatch.setattr(fused, "_DISPATCH_KEYS", {"cpu": "CPU"} if has_fused else {})
    states, usual = STEPS[op]
    case = list_case("any", [(size,) for size in sizes], states, masters, **usual)
    case = with_device_settings(case, names - {"device_steps"} if op == "sgd_step" else names)
    assert_conforms(f"{op}_reference", case.arguments("bfloat16"), "bfloat16")


def test_negative_momentum_stays_off_the_fused_kernel():
    """On a GPU it would fail a check that ends the process."""
    names = operators("sgd_step", arguments_of("sgd_step", "float32", momentum=-0.5)).names
    assert "_fused_sgd_" not in names


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(device_steps=torch.ones(())), ValueError, "device_steps has 1 tensors, but params"),
        (dict(device_steps=[torch.tensor(1)] * 3), TypeError, "device_steps has dtype int64"),
        (dict(device_lr=torch.ones(2)), ValueError, r"device_lr has shape \(2,\)"),
        (dict(device_grad_scale=2.0), TypeError, "device_grad_scale must be a tensor"),
        (dict(found_inf=torch.ones((), device="meta")), ValueError, "found_inf is on meta"),
    ],
)
def test_bad_device_settings(change, error, message):
    with pytest.raises(error, match=message):
        KernelLoader().load("adam_step")(**arguments_of("adam_step", "float32") | change)


@pytest.mark.parametrize(
    ("op", "changes", "is_first"),
    [
        ("adam_step", {}, False),
        ("adam_step", dict(device_lr=torch.ones(()), found_inf=torch.ones(())), False),
        ("adam_step", dict(masters=True), True),
        ("adam_step", dict(exp_avgs=[torch.ones(3, 5)] * 3), True),
        ("adam_step", dict(device_grad_scale=torch.ones(())), True),
        ("sgd_step", {}, False),
        ("sgd_step", dict(grad_scale=2.0), True),
        ("sgd_step", dict(grads=[torch.ones(3, 5)] * 3), True),
        ("lamb_step", {}, True),
    ],
)
def test_triton_is_first_where_the_reference_makes_several_passes(op, changes, is_first):
    arguments = arguments_of(op, "bfloat16", **changes)
    call = KernelLoader().load(f"{op}_reference")._bind(**arguments)[0]._replace(device="cuda")
    assert (REGISTRY.find(f"{op}_triton")._priority_for(call, None) > 0) == is_first


@pytest.mark.parametrize(
    ("op", "rows"),
    [
        ("adam_step", benchmarks.adam_rows),
        ("sgd_step", benchmarks.sgd_rows),
        ("lamb_step", benchmarks.lamb_rows),
        ("grad_norm", benchmarks.grad_norm_rows),
    ],
)
def test_the_gpu_rows_have_rivals_that_agree(op, rows, monkeypatch):
    monkeypatch.setattr(benchmarks, "_GPU_MODEL", [(40, 9), (17,)])
    monkeypatch.setattr(benchmarks, "_SMALL_TENSORS", [(3,)])
    kernel, cpu = KernelLoader().load(f"{op}_reference"), torch.device("cpu")
    for row in (row for row in rows() if isinstance(row, GpuBenchmark)):
        dtype = row.case.dtypes[0]
        given = row.case.arguments(dtype)
        ours = observe(lambda given=given: kernel(**given), given, cpu)
        for prepare in row.rivals.values():
            given = row.case.arguments(dtype)
            theirs = observe(prepare(**given), given, cpu)
            assert not disagreement(ours, theirs, dtype, row.tolerance)
