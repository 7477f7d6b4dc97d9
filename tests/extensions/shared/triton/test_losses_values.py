"""Both losses in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.losses import formulas, samples
from tests.extensions.shared.triton.last_program import run_only_the_last_program
from tests.support.conformance import assert_conforms, samples_of
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of infinities
]
LOSS, HEAD = OPS = ("cross_entropy", "linear_cross_entropy")
REDUCTIONS = ("mean", "sum", "none")


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def check(op, case, dtype="float32"):
    assert_conforms(f"{op}_triton", case.arguments(dtype), dtype, case.grad)


def loss_and_grad(function, logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, **options)
    return loss, *torch.autograd.grad(loss, logits, torch.full_like(loss, 3.0))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Where no launch looks at a target's values."""
    monkeypatch.setattr("kernel_loader.extensions.ops.losses.triton.check_range", lambda *_: None)


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in OPS for case in samples_of(op).cases], ids=str
)
def test_every_sample(op, case):
    for dtype in KERNEL_DTYPES:
        check(op, case, dtype)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    rows=st.integers(1, 3),
    classes=st.integers(1, 40) | st.integers(2040, 9000),
    step=st.integers(1, 2),
    spread=st.sampled_from([0.01, 1.0, 20.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    ignore_index=st.sampled_from([-100, 0, 1, -(2**63)]),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    reduction=st.sampled_from(REDUCTIONS),
)
def test_cross_entropy_follows_torch_in_float64(rows, classes, step, spread, dtype, **options):
    draw = Draw(classes, dtype)
    logits = draw(rows, classes * step + 1, std=spread)[:, 1::step]
    target = draw.integers(0, classes, rows).where(draw.bools(rows), options["ignore_index"])
    loss, grad = loss_and_grad(load(LOSS), logits, target, **options)
    want, want_grad = loss_and_grad(F.cross_entropy, logits.double(), target, **options)
    assert_close(loss, want.float(), rtol=1e-6, atol=1e-6, equal_nan=True)
    assert_close(grad, want_grad.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.oldest_triton
@pytest.mark.parametrize(("rows", "classes"), [(2, 40003), (9, 4200), (4200, 3)])
def test_very_wide_rows_and_very_many(rows, classes):
    check(LOSS, samples.loss("large", (rows,), classes, 0.2, label_smoothing=0.1), "bfloat16")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [5, 4200])
def test_nan_and_infinity_come_out_as_in_torch(classes, smoothing):
    logits, target = Draw(0, torch.float32)(6, classes), torch.tensor([2] * 5 + [classes - 1])
    logits[0, -1], logits[1, 0], logits[2, 2], logits[3] = torch.nan, torch.inf, *[-torch.inf] * 2
    logits[4, 3:] = logits[5, :-2] = -torch.inf
    options = dict(reduction="none", label_smoothing=smoothing)
    got = loss_and_grad(load(LOSS), logits, target, **options)
    want = loss_and_grad(F.cross_entropy, logits.double(), target, **options)
    assert_close(got, [each.float() for each in want], equal_nan=True)


@pytest.mark.parametrize("op", OPS)
def test_nan_in_an_ignored_row_goes_nowhere(op):
    rows, target = Draw(0, torch.float32)(2, 9), torch.tensor([-100, 3])
    rows[0] = torch.nan
    leaves = [x.requires_grad_() for x in ([rows] if op == LOSS else [rows, torch.eye(9)])]
    loss = load(op)(*leaves, target)
    assert_close(loss, F.cross_entropy(rows[1], target[1]))
    grads = torch.autograd.grad(loss, leaves)
    assert not grads[0][0].any() and grads[-1].isfinite().all()


@pytest.mark.oldest_triton
@pytest.mark.parametrize(("reduction", "dtype"), [*zip(REDUCTIONS, KERNEL_DTYPES, strict=True)])
def test_chunks_add_up(reduction, dtype, monkeypatch):
    monkeypatch.setattr(formulas, "_CPU_CHUNK_LOGITS", 1)
    options = dict(softcap=3.0, logit_scale=2.0, label_smoothing=0.1, reduction=reduction)
    check(HEAD, samples.head("chunks", (257,), 12, 41, True, **options), dtype)


def test_a_head_with_wide_rows_that_need_no_padding():
    check(HEAD, samples.head("wide", (3,), 8, 4160, softcap=1.5))


def test_a_logit_far_past_the_cap_has_no_gradient():
    hidden = torch.tensor([[500.0, -500.0, 900.0]], requires_grad=True)
    loss = load(HEAD)(hidden, torch.eye(3), torch.tensor([1]), softcap=3.3)
    assert_close(loss, F.cross_entropy(torch.tensor([3.3, -3.3, 3.3]), torch.tensor(1)))
    assert not torch.autograd.grad(loss, hidden)[0].any()


@pytest.mark.oldest_triton
@pytest.mark.parametrize("value", [5, -1, 2**40])
@pytest.mark.parametrize("op", OPS)
def test_a_bad_target_trips_an_assertion_and_touches_no_memory(op, value, as_on_a_gpu, monkeypatch):
    inputs = [torch.ones(2, 5), *([torch.eye(5)] if op == HEAD else []), torch.tensor([0, value])]
    with pytest.raises(Exception, match="target holds an index that is out of range"):
        load(op)(*inputs)
    monkeypatch.setattr("triton.language.semantic.TritonSemantic.device_assert", lambda *_: None)
    assert load(op)(*inputs, reduction="none").isnan().tolist() == [False, True]


@pytest.mark.parametrize("op", OPS)
def test_nothing_is_read_on_the_host_and_a_shifted_view_is_not_copied(op, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr("kernel_loader.extensions.runtime.launcher.is_unobserved", lambda _: True)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *a, **k: None)
    rows, target = torch.ones(2, 9, 64)[:, :-1].requires_grad_(), torch.ones(2, 9).long()[:, 1:]
    kernel, inputs = load(op), [rows, *([torch.eye(64)] if op == HEAD else []), target]
    with Operators() as seen:
        torch.autograd.grad(kernel(*inputs), rows)
    assert seen.names and not seen.host_reads
    assert op == HEAD or seen.largest == target.numel() * 8


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**31 // 23 + 1)], ids=["rows", "columns"])
def test_logits_that_span_more_than_2_to_the_31_elements(strides):
    memory = torch.empty(2**31 + 4096, dtype=torch.float16)  # other pages are never touched
    logits = memory.as_strided((3, 24), strides).copy_(Draw(0, torch.float16)(3, 24))
    arguments = dict(logits=logits, target=torch.tensor([0, 7, 23]))
    assert_conforms(f"{LOSS}_triton", arguments, "float16", ["logits"])


def test_a_gradient_of_more_than_2_to_the_31_elements(monkeypatch):
    run_only_the_last_program(monkeypatch)
    row, height = Draw(0, torch.float16)(2048), 2**20 + 1
    target = torch.tensor(5)
    got = loss_and_grad(load(LOSS), row.expand(height, -1), target.expand(height), reduction="none")
    want = loss_and_grad(samples.textbook_loss, row, target)
    assert_close([each[-1] for each in got], want)


@pytest.mark.parametrize("op", OPS)
def test_compiles_whole_and_has_a_second_derivative(op):
    kernel, case = load(op), samples_of(op).cases[0]
    arguments = with_grad(case.arguments("float32"), case.grad)
    leaf = arguments[case.grad[0]]
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: kernel(**given), fullgraph=True, backend="aot_eager")
    grads = [torch.autograd.grad(each(**arguments), leaf) for each in (compiled, kernel)]
    assert_close(*grads, rtol=0, atol=0)
    seconds = []
    for function in (kernel, samples_of(op).formula):
        (grad,) = torch.autograd.grad(function(**arguments), leaf, create_graph=True)
        seconds += torch.autograd.grad(grad.square().sum(), leaf)
    assert_close(*seconds, rtol=1e-4, atol=1e-9)


def test_launches_check_what_a_traced_program_gives_them():
    load(LOSS)
    logits, target, name = torch.ones(2, 4), torch.ones(2).long(), f"{LOSS}_triton"
    with pytest.raises(ValueError, match="one integer for each row"):
        torch.ops.kernel_loader.cross_entropy(logits, target[:1], 0, 0.0, "mean", name)
