"""Every op under each of torch's tools that trace, transform or count a program."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_loader import KernelLoader, record_calls
from kernel_loader.extensions import builtin_ops
from tests.support.conformance import samples_of

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

ADAM = dict(step=2, lr=0.1, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)
# For each op, its tensors at a size n, and its other arguments.
CALLS = {
    "adam_step": (lambda r, n: (r(n), r(n), r(n), r(n).abs()), ADAM),
    "add_rms_norm": (lambda r, n: (r(n, 4), r(n, 4), r(4)), {}),
    "causal_conv1d": (
        lambda r, n: (r(n, 2, 3), r(3, 4), r(3)),
        {"activation": "silu"},
    ),
    "cross_entropy": (lambda r, n: (r(n, n + 1), torch.arange(n)), {}),
    "flash_attention": (
        lambda r, n: (r(1, n, 2, n), r(1, 2 * n, 1, n), r(1, 2 * n, 1, n)),
        {"causal": True},
    ),
    "gated_delta_rule": (
        lambda r, n: (*r(3, n, 2, 1, 4), r(n, 2, 1), r(n, 2, 1), r(n, 1, 4, 4)),
        {"qk_l2norm": True},
    ),
    "gelu_and_mul": (lambda r, n: (r(n, 3), r(n, 3)), {}),
    "grad_norm": (lambda r, n: ([r(n), r(2, n)],), {}),
    "grouped_linear": (lambda r, n: (r(n, 3), r(2, n + 2, 3), torch.tensor([0, 1, n])), {}),
    "kv_cache_write": (
        lambda r, n: (r(n, 1, 4), r(n, 1, 4), r(n, 2, 1, 4), r(n, 2, 1, 4), torch.arange(n) * 2),
        {},
    ),
    "lamb_step": (lambda r, n: (r(n), r(n), r(n), r(n).abs()), ADAM),
    "latent_attention": (lambda r, n: (r(1, 2, 2, 5), r(1, n, 4), r(1, n, 2), r(12, 4)), {}),
    "layer_norm": (lambda r, n: (r(n, n + 1), r(n + 1), r(n + 1)), {}),
    "linear": (lambda r, n: (r(n, 3), r(n + 2, 3), r(n + 2)), {}),
    "linear_cross_entropy": (lambda r, n: (r(n, 3), r(n + 1, 3), torch.arange(n)), {}),
    "moe_combine": (lambda r, n: (r(2 * n, 3), torch.arange(2 * n).view(n, 2), r(n, 2)), {}),
    "moe_dispatch": (
        lambda r, n: (r(n, 3), torch.zeros(n, 1, dtype=torch.int64)),
        {"num_experts": 2, "capacity": 4},
    ),
    "moe_route": (lambda r, n: (r(n, n + 2),), {"top_k": 2, "normalize": True}),
    "paged_attention": (
        lambda r, n: (
            *(r(1, 1, 2, 4), r(n, 2, 1, 4), r(n, 2, 1, 4)),
            *(torch.arange(n)[None].int(), torch.tensor([2 * n - 1]).int()),
        ),
        {},
    ),
    "rms_norm": (lambda r, n: (r(n, n + 1), r(n + 1)), {}),
    "rotary_embedding": (lambda r, n: (r(1, n, 2, 4), r(n, 2), r(n, 2)), {}),
    "sample": (
        lambda r, n: (r(n, 3 * n), r(n).sigmoid(), torch.arange(n).repeat(n, 1), torch.arange(1)),
        {"repetition_penalty": 1.5, "top_k": 4, "top_p": 0.8, "min_p": 0.1},
    ),
    "scaled_masked_softmax": (lambda r, n: (r(1, 2, n, n),), {"scale": 0.5, "causal": True}),
    "selective_scan": (
        lambda r, n: (r(n, 2, 2, 3), r(n, 2, 2), r(2), *r(2, n, 2, 1, 4), r(2), r(n, 2, 3, 4)),
        {"dt_softplus": True, "A_is_log": True},
    ),
    "sgd_step": (lambda r, n: (r(n), r(n)), {"lr": 0.1, "weight_decay": 0.5}),
    "silu_and_mul": (lambda r, n: (r(n, 3), r(n, 3)), {}),
}
OPS = sorted(
    {*builtin_ops()} - {"quantized_linear", "quantized_embedding", "fused_linear"}
)  # which tests/extensions/ops/products puts through them


def writes(op):
    return builtin_ops()[op]._contract().writes


DIFFERENTIABLE = [op for op in OPS if builtin_ops()[op]._differentiable and not writes(op)]
FOR_INFERENCE = ("paged_attention", "latent_attention")  # gradients go to their references
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def _attention_may_need_its_reference(_quiet_and_clean):
    warnings.filterwarnings("ignore", r"kernel-loader: \w+_attention_reference serves")


def inputs(op, size):
    generator = torch.Generator().manual_seed(size)
    return CALLS[op][0](lambda *shape: torch.randn(shape, generator=generator), size)


def program(op, function):
    """It returns the op's results, and then its inputs, which some ops change."""

    def run(*tensors):
        results = tree_leaves(function(*tensors, **CALLS[op][1]))
        return (*[x for x in results if x is not None], *[x + 0 for x in tree_leaves(tensors)])

    return run


def fast(op):
    return f"{op}_cpu"


def loaded(op):
    """With plans in place, which no tool may run."""
    run = program(op, KernelLoader(prefer=[fast(op)], strict=True).load(op))
    for size in (2, 3):
        run(*inputs(op, size))
    return run


def in_float64(tensors):
    return tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, tensors)


def expected(op, size):
    return program(op, samples_of(op).formula)(*in_float64(inputs(op, size)))


def assert_right(got, want):
    assert_close(got, want, check_dtype=False, **CLOSE)


def of_floats(run, tensors):
    """The same program, of and to its floating tensors alone; and those."""

    def function(*floats):
        given = iter(floats)
        results = run(*[next(given) if x.is_floating_point() else x for x in tensors])
        return tuple(x for x in results if x.is_floating_point())

    return function, tuple(x for x in tensors if x.is_floating_point())


@pytest.mark.parametrize("backend", ["fast", "reference"])
@pytest.mark.parametrize("op", OPS)
def test_jit_traces_at_one_size_and_runs_at_another(op, backend):
    run = loaded(op) if backend == "fast" else program(op, KernelLoader().load(f"{op}_reference"))
    traced = torch.jit.trace(run, inputs(op, 2), check_trace=False)
    assert_right(traced(*inputs(op, 6)), expected(op, 6))


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if op not in FOR_INFERENCE])
def test_a_trace_passes_its_own_check_and_has_gradients(op):
    def gradients(function, floats):
        floats = [x.requires_grad_() for x in floats]
        return torch.autograd.grad(sum(x.sin().sum() for x in function(*floats)), floats)

    run, example = loaded(op), tuple(x.requires_grad_(x.is_floating_point()) for x in inputs(op, 2))
    want = gradients(*of_floats(program(op, samples_of(op).formula), in_float64(inputs(op, 6))))
    assert_right(gradients(*of_floats(torch.jit.trace(run, example), inputs(op, 6))), want)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pre_dispatch": True},
        pytest.param({"tracing_mode": "fake"}, marks=pytest.mark.slow),
        pytest.param({"tracing_mode": "symbolic"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["fast", "reference"])
@pytest.mark.parametrize("op", OPS)
def test_make_fx_keeps_no_value(op, backend, options):
    run = loaded(op) if backend == "fast" else program(op, KernelLoader().load(f"{op}_reference"))
    zeros = tree_map_only(Tensor, torch.zeros_like, inputs(op, 3))
    assert_right(make_fx(run, **options)(*zeros)(*inputs(op, 3)), expected(op, 3))


@pytest.mark.parametrize("op", OPS)
def test_fake_mode_runs_no_kernel_on_real_tensors(op):
    run, given = loaded(op), inputs(op, 3)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        got = run(*given)
    assert [(type(x), x.dim()) for x in got] == [(FakeTensor, x.dim()) for x in expected(op, 3)]
    assert_close(given, inputs(op, 3), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_functionalize(op):
    run = torch.func.functionalize(loaded(op))
    assert_right(run(*inputs(op, 3)), expected(op, 3))
    given = inputs(op, 3)
    run(*given)
    leaves = tuple(tree_leaves(given))
    assert_right(leaves, expected(op, 3)[-len(leaves) :])


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_jvp(op):
    def tangents(run, tensors):
        function, floats = of_floats(run, tensors)
        return torch.func.jvp(function, floats, tuple(x.cos() for x in floats))

    want = tangents(program(op, samples_of(op).formula), in_float64(inputs(op, 3)))
    assert_right(tangents(loaded(op), inputs(op, 3)), want)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_vectorized_jacobian(op):
    jacobian = torch.autograd.functional.jacobian
    want = jacobian(*of_floats(program(op, samples_of(op).formula), in_float64(inputs(op, 2))))
    function, floats = of_floats(loaded(op), inputs(op, 2))
    with record_calls() as calls:
        got = jacobian(function, floats, vectorize=True)
    assert_right(got, want)
    assert [*calls.counts] == [f"{op}_reference" if op in FOR_INFERENCE else fast(op)]


class Exported(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, *tensors):
        return self.run(*tensors)


def in_a_new_process(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_saved_programs_load_in_a_new_process(tmp_path):
    for op in OPS:
        program = torch.export.export(Exported(loaded(op)), inputs(op, 3), strict=False)
        torch.export.save(program, tmp_path / f"{op}.pt2")
        torch.jit.trace(loaded(op), inputs(op, 2), check_trace=False).save(f"{tmp_path}/{op}.jit")
    torch.save({op: (inputs(op, 3), expected(op, 3)) for op in OPS}, tmp_path / "calls.pt")
    code = """if True:
        import copy, sys, torch, kernel_loader
        kernel_loader.register_operators()
        for op, (given, want) in torch.load(f"{sys.argv[1]}/calls.pt").items():
            path = f"{sys.argv[1]}/{op}"
            for run in (torch.export.load(f"{path}.pt2").module(), torch.jit.load(f"{path}.jit")):
                got = run(*copy.deepcopy(given))
                torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-5)
    """
    in_a_new_process(code, tmp_path)
