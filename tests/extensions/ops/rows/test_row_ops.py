"""What the conformance suite leaves out for the norms, rotary, gated activations and softmax."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader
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

each_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


@each_op
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(data=st.data(), dtype=st.sampled_from(KERNEL_DTYPES), seed=st.integers(0, 1000))
def test_any_shape_and_strides(op, data, dtype, seed):
    arguments = random_arguments(op, data, Draw(seed, getattr(torch, dtype)))
    floats = [k for k, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()]
    assert_conforms(f"{op}_cpu", arguments, dtype, floats)


@each_op
def test_the_same_bits_on_any_number_of_threads(op):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(results(load(op), arguments_of(op, large=True)))
    finally:
        torch.set_num_threads(before)
    assert_close(found[1:], found[:1] * 2, atol=0, rtol=0)


@each_op
def test_unaligned_memory(op):
    def shifted(tensor):
        memory = bytearray(tensor.numel() * tensor.element_size() + 1)
        moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
        return moved.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    arguments = arguments_of(op, "bfloat16")
    moved = {k: shifted(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    assert_close(results(load(op), moved), results(load(op), arguments), atol=0, rtol=0)


@each_op
def test_registration_passes_opcheck(op):
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "kernel_loader":
                calls.append((function, args))
            return function(*args, **kwargs or {})

    calls, kernel, arguments = [], load(op), arguments_of(op, "bfloat16")
    with Recorder():
        results(kernel, arguments)
    (forward, inputs), (backward, backward_inputs) = calls
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    plain = [value.detach() if torch.is_tensor(value) else value for value in backward_inputs]
    for function, args in ((forward, inputs), (backward, tuple(plain))):
        assert set(torch.library.opcheck(function, args, test_utils=checks).values()) == {"SUCCESS"}


@each_op
def test_compiles_whole_with_dynamic_shapes(op):
    torch._dynamo.reset()
    kernel, arguments = KernelLoader(strict=True).load(op), arguments_of(op)
    compiled = torch.compile(
        lambda **given: kernel(**given), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert kernel.select(**arguments) == f"{op}_cpu"
    assert_close(results(compiled, arguments), results(kernel, arguments), atol=0, rtol=0)


@pytest.mark.slow
def test_inductor_gets_the_layouts_that_it_was_promised():
    kernels = {op: load(op) for op in CASES}

    def chain(x, weight):
        x, total = kernels["add_rms_norm"](x.mT, kernels["layer_norm"](x.mT, weight), weight)
        x = kernels["rotary_embedding"](
            kernels["silu_and_mul"](x, total).mT, x[0, :, 0], x[0, :, 1]
        )
        x = kernels["gelu_and_mul"](x.mT, kernels["rms_norm"](x.mT))
        return kernels["scaled_masked_softmax"](x.mT, causal=True)

    draw = Draw(0, torch.float32)
    arguments = with_grad({"x": draw(2, 3, 4, 10), "weight": draw(4)}, ("x", "weight"))
    assert_close(
        results(torch.compile(chain, fullgraph=True), arguments), results(chain, arguments)
    )


@each_op
@each_backend
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_autocast_changes_nothing(op, backend, dtype):
    kernel, arguments = load(op, backend), arguments_of(op, dtype)
    with torch.autocast("cpu", torch.bfloat16):
        got = results(kernel, arguments)
    assert_close(got, results(kernel, arguments), atol=0, rtol=0)


@each_op
def test_float64_and_meta_tensors_reach_the_reference(op):
    kernel, arguments = KernelLoader(strict=True).load(op), arguments_of(op, "float64")
    assert kernel.select(**arguments) == f"{op}_reference"
    want = results(samples_of(op).formula, arguments)
    assert_close(results(kernel, arguments), want)
    meta = kernel(**{k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()})
    assert (meta[0] if isinstance(meta, tuple) else meta).shape == want[0].shape


@each_op
def test_the_probe_has_the_calls_features(op):
    kernel = load(op)
    for case in samples_of(op).cases:
        call = kernel._bind(**case.arguments("bfloat16"))[0]
        if "empty" not in call.features:
            probe = kernel._bind(**samples_of(op).probe(call).arguments("bfloat16"))[0]
            assert (probe.features, probe.options) == (call.features, call.options), case.name


@pytest.mark.parametrize("op", ["add_rms_norm", "silu_and_mul", "gelu_and_mul"])
def test_mixed_inputs_promote_under_autocast(op):
    low, wide = Draw(0, torch.bfloat16)(3, 8), Draw(1, torch.float32)(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        got = load(op)(low, wide)
    assert_close(got, load(op)(low.float(), wide), atol=0, rtol=0)


@each_backend
def test_float16_statistics_neither_overflow_nor_lose_eps(backend):
    ones = torch.ones(1, 8, dtype=torch.float16)
    assert torch.equal(load("rms_norm", backend)(8000 * ones), ones)
    assert torch.equal(load("add_rms_norm", backend)(4000 * ones, 4000 * ones)[0], ones)
    assert torch.equal(load("layer_norm", backend)(0 * ones, eps=1e-12), 0 * ones)


@pytest.mark.parametrize(("mean", "std"), [(0.4, 1), (0.6, 1), (30, 1), (1e6, 1), (1e20, 1e15)])
def test_layer_norm_loses_nothing_to_a_large_mean(mean, std):
    x = Draw(0, torch.float32)(4, 1001, std=std) + mean
    assert_close(load("layer_norm")(x), samples_of("layer_norm").formula(x.double()).float())
    constant = torch.full((2, 1001), mean / 3)
    assert not load("layer_norm")(constant, eps=1e-12).any()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_residual_sum_has_torchs_bits(dtype):
    draw = Draw(0, getattr(torch, dtype))
    x, residual = draw(50, 99), draw(50, 99)
    normed, total = load("add_rms_norm")(x, residual)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, load("rms_norm")(total))


def test_either_output_of_add_rms_norm_may_go_unused():
    for used in (0, 1):
        found = []
        for kernel in (load("add_rms_norm"), samples_of("add_rms_norm").formula):
            arguments = arguments_of("add_rms_norm")
            kernel(**arguments)[used].sum().backward()
            found.append((arguments["x"].grad, arguments["residual"].grad))
        assert_close(*found)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_parameter_gradients_stay_accurate_over_many_rows(op):
    x, weight = Draw(0, torch.float32)(1, 8).expand(100_000, 8), torch.ones(8, requires_grad=True)
    out = load(op)(x, weight)
    out.sum().backward()
    assert_close(weight.grad, 100_000 * out[0].detach())


def test_a_nan_with_every_bit_set_survives_rounding_to_bfloat16():
    nans = torch.full((40,), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    x = torch.ones(1, 1, 1, 40, dtype=torch.bfloat16)
    assert load("rms_norm")(x, nans).isnan().all()
    assert load("rotary_embedding")(x, nans[None, :20], nans[None, :20]).isnan().all()
    assert load("scaled_masked_softmax")(x, nans).isnan().all()


@pytest.mark.parametrize(
    ("op", "options"), [("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})]
)
def test_activations_saturate_on_huge_inputs(op, options):
    gate = torch.tensor([-3e38, -1e20, -200.0, 200.0, 1e20, 3e38], requires_grad=True)
    out = load(f"{op}_and_mul")(gate, torch.ones(6), **options)
    out.backward(torch.ones(6))
    assert torch.equal(out, gate.relu())
    assert torch.equal(gate.grad, (gate > 0).float())


@each_backend
def test_activations_take_a_scalar(backend):
    out = load("silu_and_mul", backend)(torch.tensor(1.0), torch.tensor(2.0))
    assert_close(out, torch.tensor(2 / (1 + math.exp(-1))))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_softmax_rows_that_are_wholly_masked(backend, dtype):
    x = Draw(0, dtype)(2, 40).requires_grad_()
    mask = torch.tensor([[-math.inf], [torch.finfo(dtype).min]], dtype=dtype)
    out = load("scaled_masked_softmax", backend)(x, mask)
    out.backward(x.detach())
    assert not out[0].any() and not x.grad[0].any()
    assert out[1].isfinite().all() and x.grad[1].isfinite().all()


def second_derivatives(kernel, arguments):
    leaves = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
    outputs = kernel(**arguments)
    loss = sum(out.pow(3).sum() for out in (outputs if isinstance(outputs, tuple) else [outputs]))
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)


@pytest.mark.parametrize("op", CASES)
def test_second_derivatives_match_the_formula(op):
    arguments = arguments_of(op)
    exact = {
        k: v.detach().double().requires_grad_(v.requires_grad) if torch.is_tensor(v) else v
        for k, v in arguments.items()
    }
    wanted = second_derivatives(samples_of(op).formula, exact)
    for got, want in zip(second_derivatives(load(op), arguments), wanted, strict=True):
        assert_close(got.double(), want, rtol=1e-5, atol=1e-6 * want.abs().max().item())


def test_a_learned_mask_may_change_before_backward():
    found = []
    for kernel in (load("scaled_masked_softmax"), samples_of("scaled_masked_softmax").formula):
        x, bias = Draw(0, torch.float32)(2, 3, 8), torch.zeros(8, requires_grad=True)
        out = kernel(x, mask := bias.clone())
        mask += 1
        found.append(torch.autograd.grad(out, bias, x))
    assert_close(*found)


X, HEADS, TABLE = torch.ones(3, 8), torch.ones(2, 3, 1, 8), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("op", "args", "error", "message"),
    [
        ("rms_norm", ([1.0],), TypeError, "x must be a tensor"),
        ("rms_norm", (X.long(),), TypeError, "x has dtype int64"),
        ("rms_norm", (X[0, 0],), ValueError, "x has no dimensions"),
        ("rms_norm", (X, X), ValueError, r"weight has shape \(3, 8\); it must be \(8,\)"),
        ("rms_norm", (X, X[0].double()), TypeError, "weight has dtype float64"),
        ("rms_norm", (X, X[0].to("meta")), ValueError, "weight is on meta"),
        ("rms_norm", (X, None, -1.0), ValueError, "eps is -1.0"),
        ("rms_norm", (X, None, math.nan), ValueError, "eps is nan"),
        ("rms_norm", (X, None, None), TypeError, "eps must be a number"),
        ("layer_norm", (X, (8,)), TypeError, "weight must be a tensor, not tuple"),
        ("layer_norm", (X, None, X[:, 0]), ValueError, r"bias has shape \(3,\)"),
        ("add_rms_norm", (X, X[0]), ValueError, r"residual has shape \(8,\), but x has"),
        ("add_rms_norm", (X, X.half()), TypeError, "residual has dtype float16, but x has float32"),
        ("silu_and_mul", (X, X.t()), ValueError, r"up has shape \(8, 3\)"),
        ("silu_and_mul", (X.int(), X.int()), TypeError, "gate has dtype int32"),
        ("gelu_and_mul", (X, X, True), ValueError, "approximate is True"),
        ("rotary_embedding", (X, TABLE, TABLE), ValueError, r"it must be \(B, S, H, D\)"),
        ("rotary_embedding", (HEADS, X, X), ValueError, "R at most D = 8"),
        ("rotary_embedding", (HEADS, TABLE[:2], TABLE[:2]), ValueError, "S = 3"),
        ("rotary_embedding", (HEADS, *[TABLE.expand(3, 3, 4)] * 2), ValueError, "B = 2"),
        ("rotary_embedding", (HEADS, TABLE, X), ValueError, "sin has shape"),
        ("rotary_embedding", (HEADS, TABLE.long(), TABLE), TypeError, "cos has dtype int64"),
        ("rotary_embedding", (HEADS, TABLE, TABLE, "yes"), TypeError, "interleaved must be True"),
        ("scaled_masked_softmax", (X, TABLE), ValueError, "does not broadcast"),
        ("scaled_masked_softmax", (X, X.long()), TypeError, "mask has dtype int64"),
        ("scaled_masked_softmax", (X, None, math.inf), ValueError, "scale is inf"),
        ("scaled_masked_softmax", (X[0], None, 1.0, True), ValueError, "causal needs"),
    ],
)
def test_bad_input_is_named(op, args, error, message):
    with pytest.raises(error, match=message):
        KernelLoader().load(op)(*args)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("rms_norm", (X, X[0, :4], 1e-6), "weight must have"),
        ("rms_norm", (X.double(), None, 1e-6), "x must be rows of floats"),
        ("rms_norm_backward", (TABLE, X, True, None, 1e-6), "gradient must have"),
        ("layer_norm", (X, None, X[0, :4], 1e-5), "bias must have"),
        ("add_rms_norm", (X, X.half(), None, 1e-6), "residual must have"),
        ("silu_and_mul", (X, TABLE), "up must have"),
        ("gelu_and_mul_backward", (X, X, "none", None, TABLE, True, True), "grad must have"),
        ("rotary_embedding", (HEADS, X, X, False), "R <= D"),
        ("rotary_embedding", (HEADS, TABLE, TABLE[:2], False), "of one shape"),
        ("scaled_masked_softmax", (X, X.half(), 1.0, False), "mask must be bool"),
        ("scaled_masked_softmax_backward", (TABLE, X, 1.0), "gradient must have"),
    ],
)
def test_kernels_check_what_a_traced_program_gives_them(name, args, message):
    op = name.removesuffix("_backward")
    load(op)
    with pytest.raises(ValueError, match=message):
        getattr(torch.ops.kernel_loader, name)(*args, f"{op}_cpu")
