"""What the conformance suite leaves out for `fused_linear`."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES
from kernel_loader.extensions.ops.fused.samples import layers, textbook
from tests.support.conformance import assert_conforms

X, W = torch.arange(128.0).cos().view(2, 64), torch.arange(2560.0).sin().view(40, 64) / 8
BLOCKS = QuantizedWeight.quantize(W)


@pytest.fixture
def fused():
    return KernelLoader().load("fused_linear")


def drawn_call(seed):
    drawn = random.Random(seed)
    formats = drawn.choice([[], [], ["q8_0"] * 3, ["q4_0", "q4_0", "q5_0"]])
    inputs = drawn.randrange(1, 9) * 32 if formats else drawn.randrange(1, 300)
    outputs = [int(400 ** drawn.random()) + 16 for _ in range(drawn.randint(1, 3))]
    settings = dict(bias=drawn.random() < 0.5, norm=drawn.choice([None, "rms", "layer"]))
    if len(outputs) == 1:
        settings |= dict(residual=drawn.random() < 0.7)
    if len(outputs) == 1 or (len(outputs) == 2 and drawn.random() < 0.7):
        outputs = outputs[:1] * len(outputs)
        activation = drawn.choice([None, "relu", "silu", "gelu", "gelu_tanh"])
        settings |= dict(gated=len(outputs) == 2, activation=activation)
    dtype, rows = drawn.choice(KERNEL_DTYPES), (int(220 ** drawn.random()),)
    return layers(str(seed), rows, inputs, outputs, formats, **settings).arguments(dtype), dtype


@pytest.mark.parametrize("seed", range(30))
def test_drawn_calls_are_right_and_the_same_on_any_number_of_threads(seed):
    (arguments, dtype), kernel = drawn_call(seed), KernelLoader().load("fused_linear_cpu")
    assert_conforms("fused_linear_cpu", arguments, dtype)
    results = []
    for threads in (1, 2, 5):  # all but the first are planned
        torch.set_num_threads(threads)
        results.append(kernel(**arguments))
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("weight", [W, BLOCKS], ids=["floats", "blocks"])
def test_a_plan_follows_the_items_of_a_list(fused, weight):
    other = QuantizedWeight.quantize(-W) if weight is BLOCKS else -W
    (want,) = fused(X, [weight])
    for weights, signs in [([weight] * 2, (1, 1)), ([weight, other], (1, -1))] * 2:
        assert_close(fused(X, weights), tuple(want * sign for sign in signs))
    assert_close(fused(X, (other,), [torch.ones(40)])[0], 1 - want)
    assert_close(fused(X, (other,), [None])[0], -want)
    assert fused.select(X, [weight]) == "fused_linear_cpu"


@pytest.mark.parametrize("weight", [W, BLOCKS], ids=["floats", "blocks"])
def test_tracers_and_the_profiler_see_one_operator(weight):
    fused = KernelLoader().load("fused_linear_cpu")

    def gate(x):
        return fused(x, [weight, weight], activation="silu", gated=True, norm="rms")[0]

    with torch.profiler.profile() as profile:
        want = gate(-X)
    assert "kernel_loader::fused_linear" in {event.name for event in profile.events()}
    for traced in (make_fx(gate)(X), torch.compile(gate, fullgraph=True, backend="aot_eager")):
        assert torch.equal(traced(-X), want)


def test_a_gradient_comes_from_the_reference(fused):
    x, weight = (each.clone().requires_grad_() for each in (X, W))
    assert fused.select(x, [weight]) == "fused_linear_reference"
    settings = dict(activation="gelu", norm="layer")
    got = fused(x, [weight], **settings)[0]
    want = textbook(x.double(), [weight.double()], **settings)[0]
    assert_close(*(torch.autograd.grad(out.sum(), (x, weight)) for out in (got, want)))


def test_autocast_lowers_the_product(fused):
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            (got,) = fused(X, [W], [W[:, 0]], residual=X[:, :40])
    low = [each.bfloat16() for each in (X, W, W[:, 0], X[:, :40])]
    assert torch.equal(got, fused(low[0], low[1:2], low[2:3], residual=low[3])[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weights=W), "weights must be a list"),
        (dict(weights=[]), "weights has 0 items"),
        (dict(weights=[W] * 4), "weights has 4 items"),
        (dict(weights=[W, BLOCKS]), "weights must be all tensors, or all"),
        (dict(weights=[W.t()]), "its last size must be 40"),
        (dict(biases=[None, None]), "biases has 2 items"),
        (dict(biases=[X[0]]), "bias has shape"),
        (dict(gated=True), "gated needs two weights"),
        (dict(weights=[W, W], activation="relu"), "activation needs a single weight"),
        (dict(weights=[W, W], gated=True, residual=X), "residual needs a single weight"),
        (dict(residual=X), "residual has shape"),
        (dict(norm_weight=X[0]), "norm_weight needs norm"),
        (dict(norm="rms", norm_bias=X[0]), "norm_bias needs norm to be 'layer'"),
        (dict(norm="rms", norm_weight=X), "norm_weight has shape"),
        (dict(activation="tanh"), "activation is 'tanh'"),
        (dict(eps=-1.0), "eps is -1.0"),
    ],
)
def test_bad_input_is_named(fused, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused(**dict(x=X, weights=[W]) | change)
