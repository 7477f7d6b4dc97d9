"""Faults of torch's CUDA kernels, which the stand-ins have too, and which no adapter may meet."""

import contextlib
import functools
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.adapters import pieces, sdpa, sdpa_cuda
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias
from kernel_loader.extensions.ops.attention.adapters.layouts import with_saved_layouts
from kernel_loader.extensions.ops.attention.samples.cases import attention_case, textbook
from kernel_loader.extensions.ops.attention.sharded import blocks
from kernel_loader.extensions.ops.attention.sharded.schedule import Block
from tests.extensions.ops.attention.gpus.gpu_cases import examples
from tests.extensions.ops.attention.gpus.pretend import TORCH_CUDA, load, needs_cudnn, pretend
from tests.extensions.ops.attention.gpus.torch_cuda_stand_in import KERNELS, check_efficient_sizes
from tests.support.disguise import GpuFunctions, on
from tests.support.machines import B200, H100, machine
from tests.support.operators import Operators

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default
SHAPE = (2, 24, 24, (4, 4), 16)
MOVED = 4  # calls, of which the last is on cuDNN if any is


def on_gpu(function, stand_ins, **arguments):
    disguised = {n: on("cuda", x) if torch.is_tensor(x) else x for n, x in arguments.items()}
    with GpuFunctions(stand_ins):
        return function(**disguised).as_subclass(torch.Tensor)


@pytest.fixture
def through_sdpa(torch_kernels):
    return functools.partial(on_gpu, sdpa.flash_attention, {SDPA: torch_kernels.sdpa})


@pytest.fixture(params=["direct", "sdpa"])
def attend(request, through_sdpa):
    return through_sdpa if request.param == "sdpa" else lambda **named: load(TORCH_CUDA)(**named)


def assert_right(attend, arguments, grad="qkv"):
    dtype = str(arguments["q"].dtype).removeprefix("torch.")
    assert mismatches(attend, textbook, with_grad(arguments, grad), dtype) == []


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def offloading():
    """As `save_on_cpu(pin_memory=True)`, which on a CPU would copy nothing."""
    return saved_tensors_hooks(lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), lambda x: x)


def with_gradient_in(layout, attend, context=contextlib.nullcontext):
    def run(**arguments):
        with context():
            results = attend(**arguments)
        out = results[0] if isinstance(results, tuple) else results
        out.register_hook(layout)
        return results

    return run


def with_gaps(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


LAYOUTS = (torch.Tensor.contiguous, heads_first, with_gaps)


@needs_cudnn
@pytest.mark.parametrize("masked", [False, True])
def test_a_gradient_may_come_in_any_layout(torch_kernels, attend, masked):
    options = {"attn_mask": lambda draw: draw(2, 1, 24, 24)} if masked else {"causal": True}
    arguments = attention_case("layout", *SHAPE, **options).arguments("bfloat16")
    turned = arguments | {name: heads_first(arguments[name]) for name in "qkv"}
    for inputs, context in (
        (arguments, contextlib.nullcontext),
        (turned, contextlib.nullcontext),
        (arguments, offloading),  # which gives backward the strides of the second
    ):
        for layout in LAYOUTS * 2:
            assert_right(with_gradient_in(layout, attend, context), inputs)
        assert torch_kernels.calls[-1] == "cudnn"


@needs_cudnn
def test_sinks_and_the_lse_share_their_plans_with_plain_calls(torch_kernels):
    """The lse's gradient is a second backward pass, as in a ring's blocks."""
    plain = attention_case("layout", *SHAPE).arguments("bfloat16")
    plain |= {name: heads_first(plain[name]) for name in "qkv"}
    for options in ({}, {"return_lse": True}, {"sinks": torch.ones(4)}):
        for layout in LAYOUTS * 2:
            assert_right(with_gradient_in(layout, load(TORCH_CUDA)), plain | options)
        assert torch_kernels.calls[-1] == "cudnn"


@needs_cudnn
def test_the_blocks_of_a_ring_share_one_plan(torch_kernels):
    def ring(q, k, v, layout):
        forward = blocks.Forward(kernel, {}, q, 16, None, training=True)
        forward.add(parts, k, v)
        softmax, sums = forward.finish(), (torch.zeros(k.shape), torch.zeros(v.shape))
        backward = blocks.Backward(kernel, {}, q, softmax, layout(seed), softmax.norm * 0)
        backward.add(parts, k, v, *sums)
        return backward.grad_q, *sums

    kernel, seed = load(TORCH_CUDA), Draw(1, torch.float16)(2, 24, 4, 16)
    parts = [Block(slice(0, 24), slice(first, first + 12), {}) for first in (0, 12)]
    inputs = list(attention_case("ring", *SHAPE).arguments("float16").values())
    wide = [x.float().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(textbook(*wide), wide, seed.float())
    for layout in LAYOUTS:
        torch.testing.assert_close(ring(*inputs, layout), expected, rtol=0, atol=0.005)
    assert set(torch_kernels.calls) == {"cudnn"}


@needs_cudnn
@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_compiled_graphs_share_their_plans_too(torch_kernels, masked):
    torch._dynamo.reset()
    options = {"attn_mask": lambda draw: draw(2, 1, 24, 24)} if masked else {}
    arguments = attention_case("layout", *SHAPE, **options).arguments("float16")
    kernel = load(TORCH_CUDA)
    for change in (torch.Tensor.contiguous, lambda out: out.transpose(1, 2).contiguous()):
        graph = torch.compile(lambda c=change, **x: c(kernel(**x)), backend="aot_eager")
        inputs = with_grad(arguments, "qkv")
        grads = [
            torch.autograd.grad(out.float().square().sum(), [inputs[name] for name in "qkv"])
            for out in (graph(**inputs), textbook(**inputs))
        ]
        torch.testing.assert_close(*grads, rtol=0, atol=0.02)
        assert torch_kernels.calls[-1] == "cudnn"


def steered(q, k, v, mask):
    """What the SDPA adapter does on a GPU, with no disguise that a transform would drop."""

    def piece(q, k, v, mask):
        inputs = (*(x.transpose(1, 2) for x in (q, k, v)), mask)
        assert sdpa_cuda.must_choose(*inputs, False, 0.0)
        options = {"dropout_p": 0.0, "is_causal": False, "scale": 0.25, "enable_gqa": False}
        return sdpa_cuda.attend(sdpa_cuda.chosen_kernel, *inputs, **options).transpose(1, 2)

    return pieces.attend_in_pieces(piece, q, k, v, mask, False, False).float().square().sum()


@needs_cudnn
@pytest.mark.parametrize("tool", ["func", pytest.param("compile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 24, 24).tril() > 0], ids=["", "masked"])
def test_sdpa_keeps_from_cudnn_a_gradient_that_it_cannot_lay_out(torch_kernels, tool, mask):
    q, k, v = with_grad(attention_case("tools", *SHAPE).arguments("float16"), "q").values()
    if tool == "func":
        found = torch.func.grad(steered)(q, k, v, mask)
    else:
        graph = torch.compile(steered, backend="aot_eager", fullgraph=True, dynamic=True)
        (found,) = torch.autograd.grad(graph(q, k, v, mask), q)
    (expected,) = torch.autograd.grad(textbook(q, k, v, attn_mask=mask).float().square().sum(), q)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02)
    assert torch_kernels.calls == ["flash" if mask is None else "efficient"]


@needs_cudnn
@pytest.mark.parametrize(
    ("keys", "options", "grad", "on_cudnn"),
    [
        (64, {}, "qkv", False),
        (192, {"attn_mask": torch.ones(1, 1, 1, 192) > 0}, "qkv", False),
        (64, {}, "", True),
        (64, {"causal": True}, "qkv", True),
        (128, {}, "qkv", True),
    ],
)
def test_scores_far_below_zero(torch_kernels, attend, keys, options, grad, on_cudnn):
    arguments = attention_case("low", 1, 64, keys, (2, 2), 16, **options).arguments("bfloat16")
    arguments["q"][..., 0], arguments["k"][..., 0] = 1, -480
    for _ in range(MOVED):
        assert_right(attend, arguments, grad)
    assert (torch_kernels.calls[-1] == "cudnn") == on_cudnn


@needs_cudnn
def test_a_checkpoint_does_not_hide_the_gradient_from_that_rule(torch_kernels):
    q = torch.ones(1, 64, 2, 8, dtype=torch.float16, requires_grad=True)
    checkpoint(load(TORCH_CUDA), q, q, q, use_reentrant=True).sum().backward()
    assert torch_kernels.calls == ["flash"] * 2


@needs_cudnn
@pytest.mark.parametrize(
    ("gpu", "version", "queries", "on_cudnn"),
    [
        (H100, 91500, 20, False),
        (H100, 91501, 20, True),
        (H100, 91900, 1, True),
        (B200, 91801, 1, True),
        (B200, 91900, 1, False),
        (B200, 92500, 1, False),
        (B200, 92500, 20, True),
        (B200, 92501, 1, True),
    ],
    ids=str,
)
def test_the_version_of_cudnn(monkeypatch, torch_kernels, attend, gpu, version, queries, on_cudnn):
    pretend(monkeypatch, machine(gpu, cudnn=version))
    torch_kernels.cudnn_decodes = on_cudnn
    for _ in range(MOVED):
        case = attention_case("version", 1, queries, 300, (2, 2), 8)
        assert_right(attend, case.arguments("float16"), grad="")
    assert ("cudnn" in torch_kernels.calls) == on_cudnn


def test_a_caller_who_asks_for_cudnn_alone_gets_it_where_it_is_right(
    monkeypatch, torch_kernels, through_sdpa
):
    pretend(monkeypatch, machine(H100, cudnn=91002))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for keys in (60, 64):
            case = attention_case("alone", 1, 20, keys, (4, 2), 8)
            assert_right(through_sdpa, case.arguments("float16"))
    assert torch_kernels.calls == ["cudnn", "efficient"]


@pytest.mark.parametrize(
    "case",
    [
        attention_case("plain", 2, 24, 24, (4, 2), 16, causal=True),
        attention_case("window", 2, 24, 24, (4, 2), 16, window=(5, 0)),
    ],
    ids=str,
)
def test_dropout_when_the_flash_operators_are_replaced(monkeypatch, torch_kernels, attend, case):
    monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA3", False)
    arguments = case.arguments("float16")
    whole, dropped = attend(**arguments), attend(**arguments, dropout_p=0.5)
    assert dropped.isfinite().all() and not torch.allclose(whole, dropped, atol=0.1)
    torch.testing.assert_close(attend(**arguments, dropout_p=1e-9), whole, rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {"causal": True}),
        ("float32", {"causal": True}),
        ("float16", {"attn_mask": torch.tensor([[[[True, False], [True, True]]]])}),
    ],
)
def test_a_batch_of_over_65535(through_sdpa, dtype, options):
    """The direct adapter hands such a call to this one."""
    few = with_grad(attention_case("few", 4, 2, 2, (1, 1), 8, **options).arguments(dtype), "qkv")
    many = few | {name: few[name].detach().repeat(16385, 1, 1, 1) for name in "qkv"}
    assert "hands this call on" in load(TORCH_CUDA).explain(**many)
    assert_right(through_sdpa, few)
    results = []
    for arguments in (few, with_grad(many, "qkv")):
        out = through_sdpa(**arguments)
        results.append([out, *torch.autograd.grad(out, [arguments[x] for x in "qkv"], out)])
    for small, large in zip(*results, strict=True):
        torch.testing.assert_close(large, small.repeat(16385, 1, 1, 1), rtol=0, atol=0.005)


@examples(25)
@given(data=st.data())
def test_calls_past_the_kernels_offsets_match_float64(monkeypatch, torch_kernels, attend, data):
    torch_kernels.offsets = 512
    monkeypatch.setattr(pieces, "OFFSETS", 512)
    queries, keys = (data.draw(st.integers(1, 50)) for _ in "qk")
    shape = [data.draw(st.sampled_from([size, 1])) for size in (2, 3, queries, keys)]
    case = attention_case(
        *("far", 2, queries, keys, (3, data.draw(st.sampled_from([1, 3]))), 8),
        attn_mask=data.draw(
            st.sampled_from([lambda d: d.bools(*shape), lambda d: d(*shape), None])
        ),
        causal=data.draw(st.booleans()),
    )
    assert_right(attend, {n: x for n, x in case.arguments("float32").items() if x is not None})


def test_dropout_in_pieces_keeps_causality(monkeypatch, torch_kernels, attend):
    torch_kernels.offsets = 512
    monkeypatch.setattr(pieces, "OFFSETS", 512)
    arguments = attention_case("drops", 2, 40, 40, (6, 3), 8, causal=True).arguments("float32")
    assert_right(functools.partial(attend, dropout_p=1e-9), arguments)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim", "mask_rows", "dropout_p"),
    [
        (69_632, 69_632, (1, 1), 64, 69_632, 0.0),
        (64, 270_000, (64, 8), 128, 1, 0.0),
        (64, 600_000, (64, 1), 128, 64, 0.0),
        (1, 270_000, (64, 64), 128, 1, 0.0),
        (16_384, 16_384, (32, 32), 64, 1, 0.1),
    ],
)
def test_the_true_sizes(torch_kernels, queries, keys, heads, dim, mask_rows, dropout_p):
    def efficient(q, k, v, bias, keeps_lse, dropout_p, causal, *, scale):
        check_efficient_sizes(*(x.transpose(1, 2) for x in (q, k, v)), bias, dropout_p)
        scores.append(q.shape[:3].numel() * k.shape[2])
        return (torch.empty_like(q),)

    empty, scores = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16), []
    q, k = empty(1, queries, heads[0], dim), empty(1, keys, heads[1], dim)
    mask = empty(1, 1, mask_rows, keys, dtype=torch.bool)
    function = load(TORCH_CUDA)._router.candidates[TORCH_CUDA].extension._implementation()
    with GpuFunctions({torch._scaled_dot_product_efficient_attention: efficient}):
        assert function(q, k, k, attn_mask=mask, dropout_p=dropout_p).shape == q.shape
    assert sum(scores) == heads[0] * queries * keys


def offloaded(attend):
    def run(**arguments):
        with offloading():
            return attend(**arguments)

    return run


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("mask", [(2, 1, 21, 21), (2, 1, 1, 21), (1, 2, 21, 21), None], ids=str)
def test_saved_tensors_may_be_offloaded(torch_kernels, attend, dtype, mask):
    torch_kernels.prefers_cudnn = False
    options = {"attn_mask": lambda draw: draw(*mask)} if mask else {}
    case = attention_case("offloaded", 2, 21, 21, (2, 2), 16, **options)
    assert_right(offloaded(attend), case.arguments(dtype))


def test_a_learned_mask_may_be_offloaded(through_sdpa):
    case = attention_case("learned", 2, 20, 20, (2, 2), 16, attn_mask=lambda d: d(2, 1, 20, 20))
    assert_right(offloaded(through_sdpa), case.arguments("bfloat16"), (*"qkv", "attn_mask"))


def masked(dtype="float32"):
    case = attention_case("masked", 2, 21, 21, (4, 4), 8, attn_mask=lambda d: d.bools(2, 1, 1, 21))
    return with_grad(case.arguments(dtype), "qkv")


def test_offloading_gets_the_mask_unexpanded_and_frees_it_after_backward(torch_kernels):
    def pack(x):
        copies.append(weakref.ref(copy := x.clone()))
        return copy

    copies = []
    with saved_tensors_hooks(pack, lambda x: x):
        out = load(TORCH_CUDA)(**masked())
    assert (2, 1, 1, 21) in [copy().shape for copy in copies]
    out.sum().backward()
    assert not any(copy() is not None for copy in copies)


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_around_a_checkpoint(torch_kernels, reentrant):
    def attend(q, k, v, attn_mask):
        run = functools.partial(load(TORCH_CUDA), attn_mask=attn_mask)
        return checkpoint(run, q, k, v, use_reentrant=reentrant)

    ours, exact = masked(), masked()
    offloaded(attend)(**ours).square().sum().backward()
    textbook(**exact).square().sum().backward()
    torch.testing.assert_close(*([given[x].grad for x in "qkv"] for given in (ours, exact)))


def test_restored_tensors_keep_a_second_derivative():
    def attend(q):
        with offloading():
            return with_saved_layouts(lambda: (q @ q[:1].expand(2, -1, -1).mT).softmax(-1) @ q)

    assert torch.autograd.gradgradcheck(attend, Draw(0, torch.float64)(2, 3, 2).requires_grad_())


def test_no_thread_outlives_a_masked_backward_pass(torch_kernels, attend):
    before = threading.enumerate()
    for _ in range(MOVED):
        attend(**masked("float16")).sum().backward()
    assert threading.enumerate() == before


@pytest.mark.parametrize("queries", [1, 21])
@pytest.mark.parametrize("rows", [False, True])
def test_a_ready_bias_is_neither_copied_nor_read(torch_kernels, queries, rows):
    draw = Draw(0, torch.bfloat16)
    q, k = draw(2, queries, 4, 16), draw(2, 301, 2 if queries == 1 else 4, 16)
    bias = as_bias(draw.bools(2, 1, queries if rows else 1, 301), q.dtype, 301, pad_rows=True)
    for _ in range(MOVED):
        with Operators() as seen:
            load(TORCH_CUDA)(q, k, k, attn_mask=bias)
    assert seen.names[0] in KERNELS
