"""The drop-in gives what torch's function gives."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from kernel_loader import KernelLoader, _Extension, override_sdpa
from kernel_loader import scaled_dot_product_attention as sdpa
from tests.support.drawn import DTYPES, NARROW, assert_same_outcome, mostly, seeded, tensors
from tests.support.dropins import OURS, assert_near, assert_same_gradients


def exact(*args, **kwargs):
    def widened(x):
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            *map(widened, args), **{name: widened(value) for name, value in kwargs.items()}
        )


def random(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.slow  # importing the database takes several seconds
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-4), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
)
def test_torchs_own_samples(served, dtype, tolerance):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    for sample in samples:
        inputs = (sample.input, *sample.args)
        assert sdpa(*inputs, **sample.kwargs).isfinite().all()
        options = {**sample.kwargs, "dropout_p": 0.0}  # each backend draws its own pattern
        served.clear()
        got, want = sdpa(*inputs, **options), exact(*inputs, **options)
        assert served.names == {OURS}
        assert got.dtype == dtype
        assert_near(got, want, tolerance)
        if dtype == torch.float32:
            assert_same_gradients(got, want, inputs, tolerance)
    assert len(samples) > 10


@st.composite
def shapes(draw):
    """Operands that broadcast to a common shape, and now and then do not."""
    leading = draw(st.lists(st.sampled_from([1, 2, 4]), max_size=3))
    queries, keys, dim, value_dim = (draw(st.integers(1, 6)) for _ in range(4))

    def varied(sizes):
        sizes = [draw(st.sampled_from([size] * 6 + [1, 1, 2])) for size in sizes]
        return sizes[draw(st.sampled_from([0, 0, 0, 0, 1, 2])) :]

    mask = draw(st.sampled_from([None, None, torch.bool, torch.float32]))
    sizes = [(queries, dim), (keys, dim), (keys, value_dim)]
    operands = [(*varied(leading), *last) for last in sizes]
    return operands, mask, varied([*leading, queries, keys])


@settings(
    derandomize=True,
    max_examples=300,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(shapes(), st.booleans(), st.booleans(), st.sampled_from([None, 0.7, 0.0, -0.5]))
def test_any_shapes_give_torchs_result_or_torchs_error(drawn, causal, gqa, scale):
    operands, mask_dtype, mask_shape = drawn
    torch.manual_seed(0)
    inputs = random(*operands)
    options = dict(is_causal=causal and mask_dtype is None, enable_gqa=gqa, scale=scale)
    if mask_dtype is not None:
        mask = torch.randn(mask_shape)
        options["attn_mask"] = mask > -0.5 if mask_dtype == torch.bool else mask
    try:
        theirs = F.scaled_dot_product_attention(*inputs, **options)
    except (RuntimeError, IndexError) as error:
        with pytest.raises(type(error)):
            sdpa(*inputs, **options)
        return
    got, want = sdpa(*inputs, **options), exact(*inputs, **options)
    assert got.is_contiguous() or not theirs.is_contiguous()
    assert_near(got, want)
    assert_same_gradients(got, want, inputs)


@seeded(100)
@given(
    data=st.data(),
    dtype=st.sampled_from(NARROW * 4 + DTYPES),
    lengths=st.tuples(mostly(3, 0, 1), mostly(5, 0, 1)),
    dropout_p=mostly(0.0, 0, False, True, 1.0, -0.1, 2, None, torch.tensor(0.0)),
    is_causal=mostly(False, True, True, True, 1, None, odds=2),
    scale=mostly(None, 2, True, 1e300, 10**400, torch.inf, torch.nan, torch.tensor(0.5), odds=2),
    autocast=mostly(False, True, odds=2),
    overridden=st.booleans(),
)
def test_any_tensors_and_options_give_torchs_result_or_torchs_error(
    data, dtype, lengths, dropout_p, is_causal, scale, autocast, overridden
):
    queries, keys = lengths
    q, k, v = (data.draw(tensors((2, 2, n, 4), dtype, odds=16)) for n in (queries, keys, keys))
    mask = data.draw(st.none() | tensors(lengths, torch.bool) | tensors(lengths, dtype))

    def call(function, context=contextlib.nullcontext):
        with context():
            return function(q, k, v, mask, dropout_p, is_causal, scale=scale)

    theirs = F.scaled_dot_product_attention
    assert_same_outcome(
        lambda: call(theirs),
        lambda: call(theirs, override_sdpa) if overridden else call(sdpa),
        autocast=autocast,
        strides=False,
    )


@pytest.mark.parametrize(
    "options", [{"dropout_p": False}, {"scale": True}, {"scale": 1e39}, {"scale": 2}]
)
def test_any_number_that_torch_takes(options):
    q = torch.randn(1, 2, 3, 8)
    want = F.scaled_dot_product_attention(q, q, q, **options)
    torch.testing.assert_close(sdpa(q, q, q, **options), want, equal_nan=True)


@pytest.mark.parametrize(
    ("batch", "value_dim", "options"),
    [
        ((), 8, {}),
        ((2,), 4, {}),
        ((2,), 8, {"dropout_p": 0.1}),
        ((2,), 8, {"attn_mask": torch.zeros(5, 5, requires_grad=True)}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_what_torch_does_not_fuse_can_be_viewed_and_changed(
    served, batch, value_dim, options, transposed
):
    q, v = random((*batch, 5, 5, 8), (*batch, 5, 5, value_dim))
    x = q.transpose(-3, -2) if transposed else q
    for function in F.scaled_dot_product_attention, sdpa:
        out = function(x, x, v, **options).view(-1).mul_(2)
        assert torch.autograd.grad(out.sum(), q)[0].any()
    assert served.names == {OURS}


@pytest.mark.parametrize(
    ("q", "kv", "options"),
    [
        ((2, 3, 2, 8), (2, 3, 5, 8), {"is_causal": True}),
        ((2, 3, 5, 8), (2, 3, 2, 8), {"is_causal": True}),
        ((2, 3, 1, 8), (2, 3, 5, 8), {"is_causal": True}),
        ((2, 6, 5, 8), (2, 2, 5, 8), {"enable_gqa": True, "is_causal": True}),
        ((2, 6, 5, 8), (1, 1, 7, 8), {"scale": 0.3}),
        ((5, 8), (7, 8), {}),
        ((3, 5, 8), (3, 7, 8), {"attn_mask": torch.arange(35).view(5, 7) % 3 > 0}),
        ((2, 2, 3, 5, 8), (2, 1, 3, 7, 8), {"attn_mask": torch.arange(14.0).view(2, 1, 1, 7)}),
    ],
)
def test_our_kernel_serves(served, q, kv, options):
    query, key, value = inputs = random(q, kv, kv)
    got, want = sdpa(query=query, key=key, value=value, **options), exact(*inputs, **options)
    assert served.names == {OURS}
    assert_near(got, want)
    assert_same_gradients(got, want, inputs)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_the_result_can_be_viewed_as_torchs_can(order, masked):
    q = torch.randn(2, 4, 6, 8).permute(order)
    mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool) if masked else None
    assert sdpa(q, q, q, mask).stride() == F.scaled_dot_product_attention(q, q, q, mask).stride()


def test_rows_with_no_key_match_torch():
    q, k, v = random(*[(1, 2, 4, 8)] * 3)
    mask = torch.zeros(4, 4)
    mask[1], mask[2] = -torch.inf, torch.finfo(torch.float32).min
    assert_near(sdpa(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask))


def test_autocast_casts_mixed_inputs(served):
    q, k, v = random(*[(1, 2, 9, 8)] * 3)
    mask = torch.randn(9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        got = sdpa(q, k, v.bfloat16(), mask)
    assert (got.dtype, served.names) == (torch.bfloat16, {OURS})
    assert_near(got, exact(*(x.bfloat16() for x in (q, k, v, mask))), 2**-7)


def test_dropout_follows_the_seed_and_keeps_the_mean(served):
    q, v = torch.zeros(1, 4, 64, 8), torch.ones(1, 4, 64, 8)
    first, second = (torch.manual_seed(1) and sdpa(q, q, v, dropout_p=0.5) for _ in range(2))
    assert torch.equal(first, second) and served.names == {OURS}
    assert first.std() > 0.05 and abs(first.mean() - 1) < 0.05


def test_what_is_left_to_torch(served, monkeypatch):
    theirs = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)  # must not recurse
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    for arguments in [
        (q.double(), k.double(), k.double()),
        (q[:, :, :0], k, k),
        (q, k[:, :, :0], k[:, :, :0]),
        (q, k, k, None, 1.0),
    ]:
        assert torch.equal(sdpa(*arguments), theirs(*arguments))
    assert not served


def test_torchs_causal_bias_keeps_its_meaning():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    want = exact(q, k, k, torch.ones(3, 5, dtype=torch.bool).tril(2))
    assert_near(sdpa(q, k, k, causal_lower_right(3, 5)), want)


def test_the_math_backend_still_gives_a_second_derivative():
    (q,) = random((1, 2, 3, 8))
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(sdpa(q, q, q).square().sum(), q, create_graph=True)
    assert torch.autograd.grad(first.sum(), q)[0].abs().sum() > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole_on_first_use(dynamic):
    def attend(q, k, mask):
        return sdpa(q, k, k, is_causal=True) + sdpa(q[0], k[0], k[0], mask)

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="eager")
    q, k, mask = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), torch.randn(5, 7)
    assert_near(
        compiled(q, k, mask), exact(q, k, k, is_causal=True) + exact(q[0], k[0], k[0], mask)
    )


def test_an_extension_registered_after_first_use_serves(served, registry, monkeypatch):
    monkeypatch.delenv("KERNEL_LOADER_PREFER")
    q = torch.randn(1, 2, 3, 8)
    sdpa(q, q, q)

    @KernelLoader.register_extension
    class Late(_Extension):
        name, priority = "flash_attention_late", 100

        def load(self):
            return KernelLoader().load("flash_attention_reference")

    assert_near(sdpa(q, q, q), exact(q, q, q))
    assert "flash_attention_late" in served.names
