"""The norms, gated activations, rotary embedding and softmax in Triton's interpreter."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import record_calls
from kernel_loader._dispatch import ops
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from tests.extensions.ops.rows.calls import (
    CASES,
    arguments_of,
    each_op,
    load,
    random_arguments,
    results,
)
from tests.support.conformance import assert_conforms, samples_of
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of infinities
]
NORMS = ("layer_norm", "rms_norm", "add_rms_norm")
SOFTMAX = "scaled_masked_softmax"
WIDE = 16384 + 40  # split among programs, in every op
LARGE = ("many_rows", "many_tokens", "long_rows", "reported_200")


def check(op, arguments, dtype="float32"):
    floats = [k for k, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()]
    assert_conforms(f"{op}_triton", arguments, dtype, floats)


def on_rows(op, make, draw):
    """The op's typical call, with `make()` for each tensor of the full shape."""
    x = make()
    if op == "rotary_embedding":
        table = x.shape[-2], (x.shape[-1] - 1) // 16 * 8
        return {"x": x[None, :, None], "cos": draw(*table), "sin": draw(*table)}
    if op == SOFTMAX:
        return {"x": x, "mask": draw.bools(x.shape[-1]), "scale": 0.5, "causal": True}
    names = [name for name in arguments_of(op) if name != "approximate"]
    return {name: draw(x.shape[-1]) if name in ("weight", "bias") else make() for name in names}


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in CASES for case in samples_of(op).cases], ids=str
)
def test_every_sample(op, case):
    half = ("bfloat16", "float16")[len(case.name) % 2]
    usual = (half,) if case.name in LARGE else ("float32", half)
    for dtype in KERNEL_DTYPES if case.extreme else usual:
        assert_conforms(f"{op}_triton", case.arguments(dtype), dtype, case.grad)


@each_op
@settings(
    derandomize=True,
    deadline=None,
    max_examples=8,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data(), dtype=st.sampled_from(KERNEL_DTYPES), seed=st.integers(0, 1000))
def test_any_shape_and_strides(op, data, dtype, seed):
    check(op, random_arguments(op, data, Draw(seed, getattr(torch, dtype))), dtype)


@each_op
@pytest.mark.oldest_triton
def test_rows_too_wide_for_one_program(op):
    draw = Draw(0, torch.float32)
    arguments = on_rows(op, lambda: draw(2, WIDE) + 3, draw)
    check(op, arguments | ({"interleaved": True} if "cos" in arguments else {}))


@each_op
@pytest.mark.oldest_triton
def test_a_typical_call(op):
    assert_conforms(f"{op}_triton", arguments_of(op, "bfloat16"), "bfloat16")


def test_wide_rows_with_the_other_options():
    draw = Draw(0, torch.bfloat16)
    check("rotary_embedding", on_rows("rotary_embedding", lambda: draw(2, 2100), draw), "bfloat16")
    check("layer_norm", {"x": draw(WIDE, 2).t()}, "bfloat16")
    mask = draw(3, WIDE)
    mask[0], mask[1, :5000] = -math.inf, -math.inf
    check(SOFTMAX, {"x": draw(3, WIDE, std=30), "mask": mask, "scale": -1.0}, "bfloat16")


@pytest.mark.parametrize("width", [1001, WIDE])
def test_layer_norm_loses_nothing_to_a_large_mean(width):
    kernel, x = load("layer_norm", "triton"), Draw(0, torch.float32)(2, width) + 1e6
    assert_close(kernel(x), samples_of("layer_norm").formula(x.double()).float())
    assert not kernel(torch.full((1, width), 1e6 / 3), eps=1e-12).any()


@pytest.mark.parametrize("op", NORMS)
def test_no_eps_leaves_the_weights_gradient_finite(op):
    draw = Draw(0, torch.float32)
    check(op, on_rows(op, lambda: draw(3, 24), draw) | {"eps": 0})


def test_parameter_gradients_are_summed_in_several_waves(monkeypatch):
    monkeypatch.setattr("kernel_loader.extensions.ops.norms.triton._MOST_TILES", 2)
    monkeypatch.setattr("kernel_loader.extensions.ops.norms.triton._RESIDENT_WARPS", 2)
    draw = Draw(0, torch.float32)
    check("layer_norm", on_rows("layer_norm", lambda: draw(13, 600), draw))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_residual_sum_has_torchs_bits(dtype):
    x, residual = Draw(0, getattr(torch, dtype))(2, 9, 99)
    normed, total = load("add_rms_norm", "triton")(x, residual)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, load("rms_norm", "triton")(total))


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_of_add_rms_norm_may_go_unused(used):
    found = []
    for kernel in (load("add_rms_norm", "triton"), samples_of("add_rms_norm").formula):
        arguments = arguments_of("add_rms_norm")
        kernel(**arguments)[used].sum().backward()
        found.append((arguments["x"].grad, arguments["residual"].grad))
    assert_close(*found)


@pytest.mark.parametrize(
    ("op", "options"), [("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})]
)
def test_activations_saturate_on_huge_inputs(op, options):
    gate = torch.tensor([-3e38, -1e20, -200.0, 200.0, 1e20, 3e38], requires_grad=True)
    out = load(f"{op}_and_mul", "triton")(gate, torch.ones(6), **options)
    out.backward(torch.ones(6))
    assert torch.equal(out, gate.relu())
    assert torch.equal(gate.grad, (gate > 0).float())


def test_activations_take_a_scalar():
    check("silu_and_mul", {"gate": torch.tensor(1.0), "up": torch.tensor(2.0)})


@pytest.mark.parametrize("width", [40, WIDE])
def test_an_empty_softmax_row_ignores_its_gradient(width):
    x = torch.zeros(1, width, requires_grad=True)
    out = load(SOFTMAX, "triton")(x, torch.tensor(False))
    out.backward(torch.full_like(out, math.inf))
    assert not out.any() and not x.grad.any()


@each_op
def test_a_view_is_not_copied(op, monkeypatch):
    monkeypatch.setattr("kernel_loader.extensions.runtime.launcher.is_unobserved", lambda _: True)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *a, **k: None)
    draw = Draw(0, torch.bfloat16)
    arguments = on_rows(op, lambda: draw(2, 3, 4, 64).transpose(1, 2)[..., 32:], draw)
    if op == "rotary_embedding":
        arguments |= {"x": arguments["x"][0, :, 0].transpose(1, 2)}
    first, kernel = next(iter(arguments)), load(op, "triton")
    with Operators() as seen:
        out = kernel(**with_grad(arguments, [first]))
        out = out[0] if isinstance(out, tuple) else out
        torch.autograd.grad(out, out.grad_fn.next_functions[0][0].variable, arguments[first])
    assert seen.names == []


@each_op
@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**31 // 23 + 1)], ids=["rows", "columns"])
def test_inputs_that_span_more_than_2_to_the_31_elements(op, strides):
    draw, memory = Draw(0, torch.float16), torch.empty(2**31 + 4096, dtype=torch.float16)
    x = memory.as_strided((3, 24), strides).copy_(draw(3, 24))  # other pages are never touched
    check(op, on_rows(op, lambda: x, draw), "float16")


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("rms_norm", (2**31 + 5, 1)),
        (SOFTMAX, (2**25 + 1, 64)),
        ("silu_and_mul", (1, 2**31 + 24)),
        ("rotary_embedding", (2**13, 2**12 + 1, 2, 32)),
    ],
)
def test_the_last_program_of_more_than_2_to_the_31_elements(op, shape, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    run = InterpretedFunction.run

    def run_the_last(self, *args, grid, **options):
        last = grid[0] - 1, 0, 0
        monkeypatch.setattr(
            InterpreterBuilder, "set_grid_idx", lambda self, *_: setattr(self, "grid_idx", last)
        )
        run(self, *args, grid=(1,), **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_the_last)
    draw = Draw(0, torch.float16)
    row = draw(shape[-1] if shape[-1] < 100 else 1)
    others = {
        "silu_and_mul": lambda shape: [row.expand(shape)],
        "rotary_embedding": lambda shape: [row[:16].expand(shape[1], 16)] * 2,
    }.get(op, lambda shape: [])
    small = (*[1] * (len(shape) - 1), len(row))
    want = samples_of(op).formula(row.expand(small), *others(small))
    out = load(op, "triton")(row.expand(shape), *others(shape))
    assert_close(out.view(-1)[-len(row) :], want.view(-1), atol=4e-3, rtol=4e-3)


@each_op
def test_compiles_whole(op):
    torch._dynamo.reset()
    kernel, arguments = load(op, "triton"), arguments_of(op)
    compiled = torch.compile(lambda **given: kernel(**given), fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, arguments), results(kernel, arguments), atol=0, rtol=0)


def test_a_patched_llama_trains_on_these_kernels(monkeypatch, request):
    from kernel_loader.integrations.transformers import patch
    from tests.support import patching

    names = {f"{op}_triton" for op in ("silu_and_mul", "rotary_embedding", *NORMS[1:])}
    monkeypatch.setenv("KERNEL_LOADER_PREFER", ",".join([*names, "*_reference"]))
    ops.forget()
    request.addfinalizer(ops.forget)
    want = patching.results(model := patching.tiny())
    with record_calls() as calls:
        got = patching.results(patch(model))
    assert names <= {*calls.counts}
    assert_close(got, want, atol=2e-5, rtol=1e-4)


X, HEADS, TABLE = torch.ones(3, 8), torch.ones(2, 3, 1, 8), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("rms_norm", (X, X[0, :4], 1e-6), "weight must have"),
        ("rms_norm", (X.double(), None, 1e-6), "not torch.float64"),
        ("rms_norm_backward", (TABLE, X, True, None, 1e-6), "does not fit"),
        ("layer_norm", (X, None, X[0, :4], 1e-5), "bias must have"),
        ("silu_and_mul", (X, TABLE), "does not fit"),
        ("rotary_embedding", (HEADS, X, X, False), "R <= D"),
        ("rotary_embedding", (HEADS, TABLE, TABLE[:2], False), "does not fit"),
        (SOFTMAX, (X, HEADS, 1.0, False), "does not fit"),
        (f"{SOFTMAX}_backward", (TABLE, X, 1.0), "does not fit"),
    ],
)
def test_launches_check_what_a_traced_program_gives_them(name, args, message):
    op = name.removesuffix("_backward")
    load(op, "triton")
    with pytest.raises(ValueError, match=message):
        getattr(torch.ops.kernel_loader, name)(*args, f"{op}_triton")
