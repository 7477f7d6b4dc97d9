"""The adapter to torch's own CUDA kernels: its values, and what it adds around them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn_plans, kernels
from kernel_loader.extensions.ops.attention.samples.cases import attention_case, padding_mask
from tests.extensions.ops.attention.gpus.gpu_cases import (
    ADAPTER_CASES,
    examples,
    packed_case,
    random_cases,
)
from tests.extensions.ops.attention.gpus.pretend import (
    TORCH_CUDA,
    assert_compiles_to_the_same,
    case_named,
    check,
    check_if_served,
    load,
    needs_cudnn,
    pretend,
    refusal,
)
from tests.extensions.ops.attention.gpus.torch_cuda_stand_in import KERNELS
from tests.support.machines import A100, H100, RTX4090, T4, machine
from tests.support.operators import Operators

pytestmark = pytest.mark.usefixtures("torch_kernels")

SHAPE = (2, 24, 24, (4, 2), 16)
ONLY_IN_FLASH = {"window", "seq_len_info_q", "seq_len_info_kv", "sinks", "return_lse"}


def sinks(draw):
    return draw(4)


@pytest.fixture
def eager_for_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn_plans, "_REPEATS", 1)
    monkeypatch.setattr(cudnn_plans.Plans, "grant", lambda *_: None)  # so that all stay free


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("case", ADAPTER_CASES, ids=str)
def test_matches_float64_or_refuses(torch_kernels, case, dtype):
    torch_kernels.prefers_cudnn = False
    arguments = case.arguments(dtype)
    q, k = arguments["q"], arguments["k"]
    no_flash = dtype == "float32" or "attn_mask" in arguments or q.shape[-1] > 256
    beyond = arguments.keys() & {"softcap", "alibi_slopes", *(ONLY_IN_FLASH if no_flash else ())}
    served = check_if_served(TORCH_CUDA, case, dtype)
    assert served == (not beyond and q.numel() > 0 and k.numel() > 0)


@examples(40)
@given(case=random_cases(12, return_lse=st.booleans()))
def test_random_calls_match_float64(case):
    assert check_if_served(TORCH_CUDA, case, "float16") or "empty" in refusal(
        TORCH_CUDA, case, "float16"
    )


@st.composite
def masked_cases(draw):
    batch, queries, keys = draw(st.integers(1, 2)), *(draw(st.integers(1, 24)) for _ in "qk")
    shape = [draw(st.sampled_from([1, size])) for size in (batch, 4, queries, keys)]
    kind, transposed = draw(st.sampled_from(["bool", "own", "wide"])), draw(st.booleans())

    def mask(tensor):
        shown = tensor.bools(*shape)
        biased = tensor(*shape, dtype=torch.float32 if kind == "wide" else None)
        mask = shown if kind == "bool" else biased.where(shown, -torch.inf)
        return mask.mT.contiguous().mT if transposed else mask

    heads, causal = (4, draw(st.sampled_from([1, 2, 4]))), draw(st.booleans())
    return attention_case("masked", batch, queries, keys, heads, 12, attn_mask=mask, causal=causal)


@examples(60)
@given(case=masked_cases(), on_cudnn=st.booleans())
def test_random_masks_match_float64(torch_kernels, eager_for_cudnn, case, on_cudnn):
    torch_kernels.prefers_cudnn = on_cudnn
    check(TORCH_CUDA, case, "float16")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": -0.3},
        {"attn_mask": padding_mask(24, 24, 0)},
        {"sinks": sinks, "grad": ("sinks",), "causal": True},
        {"sinks": sinks, "grad": ("sinks",), "return_lse": True},
        {"return_lse": True},
    ],
    ids=lambda options: "-".join(options),
)
@needs_cudnn
def test_cudnn_matches_float64(torch_kernels, eager_for_cudnn, options):
    check(TORCH_CUDA, attention_case("cudnn", *SHAPE, **options), "bfloat16")
    assert set(torch_kernels.calls) == {"cudnn"}


def test_a_wide_mask_that_is_far_from_zero_keeps_its_differences():
    arguments = attention_case("far", *SHAPE).arguments("float16")
    mask, kernel = torch.randint(3, (24, 24)).float(), load(TORCH_CUDA)
    near, far = (kernel(**arguments, attn_mask=mask - shift) for shift in (2, 1e6))
    torch.testing.assert_close(far, near)


def test_spare_tokens_leave_the_sinks_gradient_alone():
    case = packed_case("spare", [5, 9], [5, 9], sinks=sinks, grad=("sinks",))
    exact = with_grad(case.arguments("float16"), case.grad)
    info = SeqLenInfo._unread(torch.tensor([0, 5, 14], dtype=torch.int32), 9)
    longer = {x: torch.cat([exact[x], exact[x][:3]]) for x in "qkv"}
    spare = exact | longer | {"seq_len_info_q": info, "seq_len_info_kv": info}
    grads = [
        torch.autograd.grad(load(TORCH_CUDA)(**given).float().square().sum(), exact["sinks"])
        for given in (exact, spare)
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_dropout_follows_the_seed_and_never_moves_to_cudnn(torch_kernels, eager_for_cudnn, dtype):
    arguments, results = attention_case("dropout", *SHAPE).arguments(dtype), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(load(TORCH_CUDA)(**arguments, dropout_p=0.25))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert "cudnn" not in torch_kernels.calls
    assert not load(TORCH_CUDA)(**arguments, dropout_p=1.0).any()


def test_passes_the_self_check(monkeypatch, torch_kernels):
    pretend(monkeypatch, machine(H100), self_check=True)
    for name in ("padded_right", "tall_sinks", "causal"):
        check(TORCH_CUDA, case_named(name), "float16")
    assert not torch_kernels.plans


@pytest.mark.parametrize(
    ("case", "dtype", "added"),
    [
        (attention_case("grouped", *SHAPE, causal=True), "bfloat16", []),
        (attention_case("wide_heads", 1, 24, 24, (4, 2), 256, causal=True), "bfloat16", []),
        (attention_case("new_queries", 2, 20, 90, (4, 2), 16, causal=True), "bfloat16", []),
        (attention_case("decode", 2, 1, 300, (4, 2), 16, causal=True), "bfloat16", []),
        (attention_case("window", *SHAPE, window=(5, 0)), "bfloat16", []),
        (attention_case("float32", 2, 20, 90, (4, 4), 16, causal=True), "float32", []),
        (packed_case("packed", [5, 9], [5, 9], causal=True), "bfloat16", []),
        (
            attention_case("bias", 2, 24, 24, (4, 4), 16, attn_mask=lambda draw: draw(24, 24)),
            "bfloat16",
            [],
        ),
        (
            attention_case("padding", 2, 24, 24, (4, 4), 16, attn_mask=padding_mask(24, 24, 9)),
            "bfloat16",
            ["new_zeros", "scalar_tensor", "where"],  # as in torch's own function
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@pytest.mark.parametrize("on_cudnn", [False, True])
def test_nothing_is_added_around_the_kernel(
    torch_kernels, eager_for_cudnn, case, dtype, added, on_cudnn
):
    torch_kernels.prefers_cudnn = on_cudnn
    arguments, kernel = case.arguments(dtype), load(TORCH_CUDA)
    kernel(**arguments)
    with Operators() as seen:
        kernel(**arguments)
    assert seen.names[:-1] == added and seen.names[-1] in KERNELS
    assert not seen.host_reads


def test_a_masked_decode_never_copies_the_cache():
    case = attention_case("decode", 2, 1, 301, (8, 2), 16, attn_mask=padding_mask(301, 301, 9))
    arguments = case.arguments("bfloat16")
    with Operators() as seen:
        load(TORCH_CUDA)(**arguments)
    assert seen.largest < arguments["k"].numel() / 8 and not seen.host_reads


def test_sinks_cost_one_pass_over_the_output():
    arguments = attention_case("sinks", 2, 24, 24, (4, 2), 128, sinks=sinks).arguments("bfloat16")
    with Operators() as seen:
        out = load(TORCH_CUDA)(**arguments)
    assert seen.written < 2.3 * out.numel() * out.element_size() and not seen.host_reads


def test_one_query_reads_only_its_window(monkeypatch):
    case, lengths = attention_case("decode", 2, 1, 300, (4, 2), 16, window=(9, 0)), []
    forward = kernels.forward

    def spy(q, k, *rest):
        lengths.append(k.shape[1])
        return forward(q, k, *rest)

    monkeypatch.setattr(kernels, "forward", spy)
    check(TORCH_CUDA, case, "bfloat16")
    assert lengths == [10]


@pytest.mark.parametrize(
    ("enabled", "options", "expected"),
    [
        (SDPBackend.FLASH_ATTENTION, {}, ["flash"]),
        (SDPBackend.EFFICIENT_ATTENTION, {}, ["efficient"]),
        (SDPBackend.MATH, {}, []),
        (SDPBackend.MATH, {"window": (3, 0)}, []),
        (SDPBackend.MATH, {"return_lse": True}, []),
    ],
)
def test_it_respects_sdpa_kernel(torch_kernels, eager_for_cudnn, enabled, options, expected):
    with sdpa_kernel(enabled):
        check(TORCH_CUDA, attention_case("chosen", *SHAPE, **options), "float16")
    assert torch_kernels.calls == expected


def test_it_can_be_mapped():
    arguments = attention_case("mapped", *SHAPE).arguments("float32")
    q, k, v = (arguments[x] for x in "qkv")
    mapped = torch.vmap(lambda q: load(TORCH_CUDA)(q, k, v))(torch.stack([q, -q]))
    torch.testing.assert_close(mapped[1], load(TORCH_CUDA)(-q, k, v))


@pytest.mark.parametrize(
    ("gpu", "platform", "dim", "expected"),
    [
        (A100, "linux", 224, "flash"),
        (RTX4090, "linux", 224, "efficient"),
        (RTX4090, "linux", 256, "flash"),
        (A100, "linux", 264, "efficient"),
        (A100, "win32", 64, "efficient"),
        (T4, "linux", 64, "efficient"),
    ],
    ids=str,
)
def test_the_kernel_suits_the_gpu(monkeypatch, torch_kernels, gpu, platform, dim, expected):
    pretend(monkeypatch, machine(gpu, platform=platform))
    case = attention_case("plain", 1, 5, 9, (2, 2), dim)
    check(TORCH_CUDA, case, "float16")
    assert torch_kernels.calls == [expected]
    said = load(TORCH_CUDA).explain(**with_grad(case.arguments("float16"), "q"))
    assert f"torch's {expected} kernel" in said
    windowed = attention_case("window", 1, 5, 9, (2, 2), dim, window=(2, 0))
    assert bool(refusal(TORCH_CUDA, windowed, "float16", True)) == (expected != "flash")


def test_a_changed_operator_is_a_quiet_refusal(monkeypatch):
    monkeypatch.setitem(kernels._SIGNATURES, "_flash_attention_forward", "query value key")
    with pytest.raises(NoKernelError, match="has changed its operator _flash_attention_forward"):
        load(TORCH_CUDA)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        attention_case("grouped", *SHAPE, causal=True),
        attention_case("window", *SHAPE, window=(3, 2)),
        attention_case("sinks", *SHAPE, sinks=sinks, grad=("sinks",), return_lse=True),
        attention_case("mask", 2, 20, 27, (4, 2), 16, attn_mask=padding_mask(27, 27, 5), causal=1),
        attention_case("decode", 2, 1, 270, (4, 2), 16, attn_mask=padding_mask(270, 270, 5)),
        packed_case("packed", [5, 9], [5, 9], causal=True, sinks=sinks),
    ],
    ids=str,
)
@pytest.mark.parametrize("on_cudnn", [False, True])
def test_it_compiles_whole(torch_kernels, case, on_cudnn):
    torch_kernels.prefers_cudnn = on_cudnn
    assert_compiles_to_the_same(TORCH_CUDA, case, "float16", exactly=False)
    fits = case.name in ("grouped", "sinks", "decode")
    assert (torch_kernels.calls[-1] == "cudnn") == (on_cudnn and fits)


@pytest.mark.parametrize("masked", [False, True])
def test_a_plan_takes_keys_of_any_length_strides_and_offset(torch_kernels, masked):
    kernel, reference = load(TORCH_CUDA), KernelLoader().load("flash_attention_reference")
    draw = torch.Generator().manual_seed(0)
    q = torch.randn(2, 3, 2, 8, generator=draw).half()
    for keys, start, width in [(5, 0, 8), (6, 0, 8), (7, 1, 16), (7, 0, 9), (2, 8, 16), (3, 0, 8)]:
        k, v = torch.randn(2, 2, keys, 2, width, generator=draw).half()[..., start : start + 8]
        mask = torch.randn(2, 1, 3, keys, generator=draw).half() if masked else None
        expected = reference(
            q.float(),
            k.float(),
            v.float(),
            attn_mask=mask if mask is None else mask.float(),
            causal=True,
        )
        found = kernel(q, k, v, attn_mask=mask, causal=True)
        torch.testing.assert_close(found, expected.half())
    assert sum(map(len, kernel._plans.values())) == 1
