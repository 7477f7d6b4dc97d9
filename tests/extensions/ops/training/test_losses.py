import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES
from kernel_loader.extensions.ops.losses import formulas, projection, samples
from kernel_loader.extensions.shared.products import host
from kernel_loader.op_builder.isa import architecture
from tests.support.conformance import assert_conforms

REDUCTIONS = ("mean", "sum", "none")


def load(op, backend="cpu"):
    return KernelLoader(strict=True).load(f"{op}_{backend}")


def loss_and_grad(function, logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, **options)
    loss.backward(torch.full_like(loss, 3.0))
    return loss, logits.grad


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 6),
    classes=st.integers(1, 40) | st.integers(1000, 3100),
    spread=st.sampled_from([0.01, 1.0, 20.0]),
    dtype=st.sampled_from(KERNEL_DTYPES),
    ignore_index=st.sampled_from([-100, 0]),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    reduction=st.sampled_from(REDUCTIONS),
)
def test_cross_entropy_follows_torch_in_float64(rows, classes, spread, dtype, **options):
    """The loss is good to float32 whatever the logits' dtype, and each gradient is rounded once."""
    torch.manual_seed(classes)
    dtype = getattr(torch, dtype)
    logits = (torch.randn(rows * classes + 1) * spread).to(dtype)[1:].view(rows, classes)
    target = torch.randint(classes, (rows,)).where(torch.rand(rows) < 0.8, options["ignore_index"])
    loss, grad = loss_and_grad(load("cross_entropy"), logits, target, **options)
    want, want_grad = loss_and_grad(F.cross_entropy, logits.double(), target, **options)
    assert_close(loss, want.float(), rtol=1e-6, atol=1e-6, equal_nan=True)
    assert_close(grad, want_grad.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [5, 2100])
def test_nan_and_infinity_come_out_as_in_torch(classes, smoothing):
    logits, target = torch.randn(7, classes), torch.full((7,), 2)
    logits[0, -1], logits[1, 0], logits[2, 2], logits[3] = torch.nan, torch.inf, *[-torch.inf] * 2
    logits[4, 3:] = logits[5, :2] = -torch.inf
    options = dict(reduction="none", label_smoothing=smoothing)
    got = loss_and_grad(load("cross_entropy"), logits, target, **options)
    assert_close(got, loss_and_grad(F.cross_entropy, logits, target, **options), equal_nan=True)


def test_ignored_rows_are_never_read():
    logits, target = torch.randn(2, 9), torch.tensor([-100, 3])
    logits[0] = torch.nan
    loss, grad = loss_and_grad(load("cross_entropy"), logits, target)
    assert_close(loss, F.cross_entropy(logits[1], target[1]))
    assert not grad[0].any()


@pytest.mark.parametrize("value", [5, -1, 2**40])
def test_class_out_of_range_is_an_error(value, backend):
    rows, target = torch.randn(2, 5), torch.tensor([0, value])
    with pytest.raises(ValueError, match=f"target holds {value}, .* from 0 to 4, or -100"):
        load("cross_entropy", backend)(rows, target)
    with pytest.raises(ValueError, match=f"target holds {value}, .* from 0 to 4, or -100"):
        load("linear_cross_entropy", backend)(rows, torch.eye(5), target)


def test_operator_checks_what_a_traced_program_passes():
    load("cross_entropy")
    logits, target = torch.ones(2, 3, 4), torch.ones(3, 2).long()
    with pytest.raises(ValueError, match="one integer for each row"):
        torch.ops.kernel_loader.cross_entropy(logits, target, 0, 0.0, "mean", "cross_entropy_cpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(target=torch.ones(3).long()), ValueError, r"target has shape \(3,\); .* be \(2,\)"),
        (dict(target=torch.ones(2)), TypeError, "target has dtype float32"),
        (dict(target=[0, 1]), TypeError, "target must be a tensor"),
        (dict(label_smoothing=1.5), ValueError, "label_smoothing is 1.5"),
        (dict(label_smoothing=torch.nan), ValueError, "label_smoothing is nan"),
        (dict(ignore_index=0.5), TypeError, "ignore_index must be an integer"),
        (dict(ignore_index=2**63), ValueError, "ignore_index is"),
        (dict(reduction="avg"), ValueError, "reduction is 'avg'"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(target=torch.tensor([0, 1])) | change
    with pytest.raises(error, match=message):
        load("cross_entropy")(torch.ones(2, 4), **arguments)
    with pytest.raises(error, match=message):
        load("linear_cross_entropy")(torch.ones(2, 4), torch.ones(3, 4), **arguments)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(formulas, "_CPU_CHUNK_LOGITS", 1)  # leaves the least: 128 tokens
    monkeypatch.setattr(projection, "_BLOCK_CLASSES", 16)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_chunks_add_up(reduction, backend, small_chunks):
    case = samples.head("chunks", (3, 131), 12, 41, True, label_smoothing=0.1, reduction=reduction)
    arguments = case.arguments("float32")
    assert_conforms(f"linear_cross_entropy_{backend}", arguments, "float32", case.grad)


@pytest.mark.skipif(architecture() != "x86_64", reason="no oneDNN for this CPU")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("slow_halves", [(), ("bfloat16", "float16")])
def test_each_kind_of_product(dtype, slow_halves, small_chunks, monkeypatch):
    monkeypatch.setattr(host, "this_host", lambda: host.Host(True, slow_halves))
    monkeypatch.setattr(host, "product_size", lambda rows, elements: "large")
    case = samples.head("products", (300,), 12, 41, True, reduction="sum")
    assert_conforms("linear_cross_entropy_cpu", case.arguments(dtype), dtype, case.grad)


class LargestTensor(torch.overrides.TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_only_one_chunk_of_logits_exists(backend, small_chunks):
    arguments = samples.head("long", (1000,), 2, 50).arguments("float32")
    kernel = load("linear_cross_entropy", backend)
    with LargestTensor() as largest:
        kernel(**arguments)
    assert 100 * 50 < largest.elements <= 128 * 50


@pytest.mark.parametrize("wanted", [("hidden",), ("weight",), ("bias",), samples.HEAD_GRAD])
def test_scaled_float16_loss_keeps_small_gradients(wanted):
    """The gradients are taken before the scale is known, and must not underflow meanwhile."""
    arguments = samples.head("scaled", (40,), 8, 300, True).arguments("float16")
    arguments["hidden"] *= 1e-4
    half = with_grad(arguments, wanted)
    exact = {k: v.double() if v.is_floating_point() else v for k, v in arguments.items()}
    exact = with_grad(exact, wanted)
    loss = load("linear_cross_entropy")(**half) * 2**15
    want = torch.autograd.grad(
        samples.textbook_head(**exact) * 2**15, [exact[name] for name in wanted]
    )
    for _ in range(2):  # a retained graph gives the same again
        got = torch.autograd.grad(loss, [half[name] for name in wanted], retain_graph=True)
        for grad, truth in zip(got, want, strict=True):
            assert_close(grad.double(), truth, rtol=1e-3, atol=1e-6 * truth.abs().max().item())


def test_torch_func_grad():
    arguments = samples.head("func", (9,), 4, 7).arguments("float32")
    hidden, kernel = arguments.pop("hidden"), load("linear_cross_entropy")
    got = torch.func.grad(lambda rows: kernel(rows, **arguments))(hidden)
    assert_close(
        got, torch.func.grad(lambda rows: samples.textbook_head(rows, **arguments))(hidden)
    )


def test_chunked_reference_compiles(small_chunks):
    kernel, case = load("linear_cross_entropy", "reference"), samples.head("traced", (200,), 4, 7)
    compiled = torch.compile(lambda **given: kernel(**given), fullgraph=True, backend="aot_eager")
    grads = []
    for function in (compiled, samples.textbook_head):
        arguments = with_grad(case.arguments("float32"), case.grad)
        grads.append(torch.autograd.grad(function(**arguments), arguments["weight"]))
    assert_close(*grads)


@pytest.mark.filterwarnings("ignore:.*deprecated", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_traced_head_trains_on_other_lengths(reduction, backend, small_chunks):
    kernel = load("linear_cross_entropy", backend)

    def inputs(tokens):
        case = samples.head("traced", (tokens,), 4, 7, True)
        arguments = with_grad(case.arguments("float32"), case.grad)
        return tuple(arguments[name] for name in ("hidden", "weight", "bias", "target"))

    traced = torch.jit.trace(
        lambda x, w, b, target: kernel(x, w, target, bias=b, reduction=reduction), inputs(130)
    )
    for tokens in (3, 300):
        *leaves, target = inputs(tokens)
        hidden, weight, bias = (leaf.double() for leaf in leaves)
        got = traced(*leaves, target)
        want = samples.textbook_head(hidden, weight, target, bias, reduction=reduction)
        assert_close(got, want.float())
        grads = [torch.autograd.grad(loss.mean(), leaves) for loss in (got, want)]
        assert_close(*grads, rtol=1e-5, atol=1e-4)
