"""What the references of the losses and of experts cost on a device that has nothing else.

Meta tensors stand in for one: they take an accelerator's branches, at any size, with no values.
"""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader._dispatch.ranking import rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader.extensions.core import indices
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.experts import samples as moe
from kernel_loader.extensions.ops.losses import formulas, projection, samples
from tests.support import machines
from tests.support.conformance import assert_conforms
from tests.support.operators import Operators

TOKENS, WIDTH, CLASSES = 8192, 2048, 128256
HALVES = ("bfloat16", "float16")


def load(op):
    return KernelLoader(strict=True).load(f"{op}_reference")


def floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


class Costs(Operators):
    """Also the most bytes that were alive at once, and the shapes of the matrix products."""

    def __init__(self):
        super().__init__()
        self.peak, self.products, self._alive = 0, [], weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            a, b = [x for x in args if torch.is_tensor(x)][-2:]
            self.products.append((*a.shape, b.shape[1]))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if name == "scatter_":  # which writes only the elements that it is given
            self.written -= result.nbytes - args[2].numel() * result.element_size()
        if torch.is_tensor(result) and not func.is_view:
            self._alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result


def costs(function, *args, backward=True, **options):
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    with Costs() as seen, torch.set_grad_enabled(backward):
        out = function(*args, **options)
        out = out[0] if isinstance(out, tuple) else out
        if backward:
            torch.autograd.grad(out, leaves, torch.empty_like(out))
    return seen


def assert_no_dearer(ours, plain):
    """The percent is for the small tensors of indices."""
    assert not ours.host_reads
    assert ours.written <= 1.01 * plain.written and ours.largest <= plain.largest


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(smoothing, backward):
    def plain(logits, target, **options):
        return F.cross_entropy(logits.float(), target, **options)

    inputs, options = (floats(64, CLASSES), integers(64)), {"label_smoothing": smoothing}
    both = (costs(f, *inputs, backward=backward, **options) for f in (load("cross_entropy"), plain))
    assert_no_dearer(*both)


@pytest.fixture
def widening_products(monkeypatch):
    """Stand-ins for the `out_dtype` of CUDA's products, which a CPU lacks."""

    def widening(product):
        def call(*tensors, out_dtype=None, out=None):
            if out_dtype is None:
                return product(*tensors, out=out)
            assert tensors[-1].dtype == tensors[-2].dtype != out_dtype
            return product(*(x.to(out_dtype) for x in tensors), out=out)

        return call

    monkeypatch.setattr(projection, "multiplies_into_float32", lambda weight: True)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, widening(getattr(torch, name)))


def test_the_fused_loss_multiplies_as_much_as_eager_in_a_quarter_of_its_memory():
    inputs = floats(TOKENS, WIDTH), floats(CLASSES, WIDTH), integers(TOKENS)
    ours = costs(load("linear_cross_entropy"), *inputs)
    eager = costs(samples.unfused, *inputs, None)
    assert not ours.host_reads
    assert ours.peak <= eager.peak / 4
    assert ours.written <= eager.written
    assert sum(m * k * n for m, k, n in ours.products) == 3 * TOKENS * WIDTH * CLASSES
    assert min(min(shape) for shape in ours.products) >= 1024


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_the_weights_gradient_loses_nothing_over_many_chunks(dtype, widens, monkeypatch, request):
    """Summed in bfloat16, 300 equal terms would stall at 256."""
    if widens:
        request.getfixturevalue("widening_products")
    monkeypatch.setattr(formulas, "_CPU_CHUNK_LOGITS", 1)
    tokens, dtype = 300 * 128, getattr(torch, dtype)
    weight = torch.zeros(2, 1, dtype=dtype, requires_grad=True)
    hidden, target = torch.ones(tokens, 1, dtype=dtype), torch.zeros(tokens, dtype=torch.int64)
    load("linear_cross_entropy")(hidden, weight, target, reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-tokens / 2, tokens / 2]


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("size", [1e-3, 1.0, 30.0])
def test_float16_gradients_neither_underflow_nor_overflow(size, reduction, widens, request):
    """Unscaled, most of these logits' gradients have only a few bits in float16."""
    if widens:
        request.getfixturevalue("widening_products")
    draw, tokens, classes = Draw(0, torch.float16), 128, 4000
    half = draw(tokens, 2, std=size).abs(), draw(classes, 2, std=0.1 / size)
    target, found = draw.integers(0, 10, tokens), []
    for function, dtype in [(load("linear_cross_entropy"), None), (samples.textbook_head, float)]:
        leaves = [x.to(dtype or x.dtype, copy=True).requires_grad_() for x in half]
        loss = function(*leaves, target, reduction=reduction).mean()
        found.append(torch.autograd.grad(loss * 2**10 / max(size, 1), leaves))
    (grad_hidden, grad_weight), (want_hidden, want_weight) = found
    assert (grad_hidden - want_hidden).norm() <= 2e-3 * want_hidden.norm()
    assert_close(grad_weight.double(), want_weight, rtol=2e-3, atol=2**-24)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dispatch_and_combine(dtype, backward):
    inputs = floats(TOKENS, WIDTH, dtype=dtype), integers(TOKENS, 8), 64
    functions = load("moe_dispatch"), moe._torch_dispatch
    assert_no_dearer(*(costs(each, *inputs, backward=backward) for each in functions))
    rows, weights = floats(8 * TOKENS, WIDTH, dtype=dtype), floats(TOKENS, 8, dtype=dtype)
    functions = load("moe_combine"), moe._torch_combine
    ours, plain = (costs(f, rows, inputs[1], weights, backward=backward) for f in functions)
    if dtype == torch.float32:  # a token with no row left is zeroed, which the plain form omits
        plain.written += (1 + backward) * TOKENS * WIDTH * 4
    assert_no_dearer(ours, plain)


@pytest.fixture
def not_a_cpu(monkeypatch):
    """The references take CPU tensors for an accelerator's."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_accelerators_combine_has_the_same_values(dtype, not_a_cpu):
    arguments = moe.mixing("any", 13, 37, 3, 5).arguments(dtype)
    assert "bmm" in costs(load("moe_combine"), *arguments.values(), backward=False).names
    assert_conforms("moe_combine_reference", arguments, dtype, moe.GRAD)


X, BAD = torch.ones(3, 3), torch.tensor([0, -5, 2])
WITH_A_BAD_INDEX = {
    "cross_entropy": lambda op: op(X, BAD, reduction="none"),
    "linear_cross_entropy": lambda op: op(X, X, BAD, reduction="none"),
    "moe_combine": lambda op: op(X, BAD[:, None], X[:, :1])[:, 0],
    "moe_dispatch": lambda op: load("moe_combine")(*op(X, BAD[:, None], 3)[::2], X[:, :1])[:, 0],
}


@pytest.mark.parametrize("op", WITH_A_BAD_INDEX)
def test_a_bad_index_trips_an_assertion_or_else_gives_nan(op, not_a_cpu, monkeypatch):
    with pytest.raises(RuntimeError, match="holds an index that is out of range"):
        WITH_A_BAD_INDEX[op](load(op))
    monkeypatch.setattr(indices, "has_assertions", lambda device_type: False)
    assert WITH_A_BAD_INDEX[op](load(op)).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("op", ["cross_entropy", "moe_combine"])
def test_a_compiled_program_asserts_too(op):
    kernel = load(op)
    compiled = torch.compile(lambda *a, **k: kernel(*a, **k), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="holds an index that is out of range"):
        WITH_A_BAD_INDEX[op](compiled)


@pytest.mark.parametrize("op", WITH_A_BAD_INDEX)
@pytest.mark.parametrize(
    ("device", "dtype", "backend"),
    [
        (machines.H100, "bfloat16", "triton"),
        (machines.MI300, "float32", "triton"),
        (machines.H100, "float64", "reference"),
        (machines.T4, "float16", "reference"),
        (machines.ASCEND, "bfloat16", "reference"),
    ],
)
def test_the_reference_serves_only_where_triton_cannot(op, device, dtype, backend):
    machine = machines.machine(device, packages={"triton": "3.7.1"})
    call = Call(device.type, 0, dtype, ("backward",), (), (), None)
    verdicts = rank(REGISTRY.extensions(op), Settings(), machine, call)
    assert next(v.extension.name for v in verdicts if not v.refusals) == f"{op}_{backend}"
