"""Inputs on which attention kernels are known to go wrong."""

import math
import mmap

import pytest
import torch

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from tests.extensions.ops.attention.cpu.random_calls import RandomCall
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, results
from tests.support.conformance import assert_conforms

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")
any_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES)
decode_and_prefill = pytest.mark.parametrize("queries", [2, 70])


@pytest.fixture(params=["flash_attention_cpu", "flash_attention_reference"])
def name(request):
    return request.param


@pytest.fixture
def kernel(name):
    return KernelLoader(strict=True).load(name)


def drawn(dtype, *sizes, **more):
    return inputs(Draw(0, getattr(torch, dtype)), *sizes, **more)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize(
    ("queries", "keys", "seen"), [(2, 5, [4, 5]), (5, 2, [0, 0, 0, 1, 2]), (1, 3, [3])]
)
def test_causal_is_aligned_bottom_right(backend, queries, keys, seen):
    kernel = KernelLoader().load(f"flash_attention_{backend}")
    v = torch.eye(keys).view(1, keys, 1, keys)
    weights = kernel(torch.zeros(1, queries, 1, keys), v, v, causal=True)[0, :, 0]
    want = [[1 / count if key < count else 0.0 for key in range(keys)] for count in seen]
    torch.testing.assert_close(weights, torch.tensor(want))


@decode_and_prefill
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_no_key_gives_zeros(kernel, queries, additive):
    mask = torch.arange(queries)[:, None].expand(-1, 10) < queries - 1
    mask = mask.float().log() if additive else mask
    arguments = with_grad(drawn("float32", queries, 10), "qkv")
    out, lse, dq, dk, dv = results(kernel, arguments | {"attn_mask": mask, "return_lse": True})
    assert not out[:, -1].any() and not dq[:, -1].any()
    assert lse[..., -1].isneginf().all()
    assert all(x.isfinite().all() for x in (out, lse[..., :-1], dq, dk, dv))


@decode_and_prefill
def test_a_row_with_no_key_has_the_lse_of_its_sink(kernel, queries):
    sinks, mask = torch.tensor([-300.0, 0.25, 300.0, -torch.inf]), torch.zeros(1, dtype=torch.bool)
    out, lse = kernel(**drawn("float32", queries), attn_mask=mask, sinks=sinks, return_lse=True)
    assert not out.any()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse))


@any_dtype
@decode_and_prefill
@pytest.mark.parametrize("wide_mask", [False, True])
def test_a_row_wholly_of_the_lowest_value_stays_finite(kernel, dtype, queries, wide_mask):
    mask = torch.zeros(queries, 300, dtype=torch.float32 if wide_mask else getattr(torch, dtype))
    mask[0] = mask[1, :250] = torch.finfo(mask.dtype).min
    arguments = with_grad(drawn(dtype, queries, 300) | {"attn_mask": mask}, [*"qkv", "attn_mask"])
    assert all(x.isfinite().all() for x in results(kernel, arguments | {"return_lse": True}))


@any_dtype
@decode_and_prefill
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=["plain", "softcap"])
def test_a_key_under_a_bool_mask_has_no_effect(kernel, dtype, queries, poison, options):
    arguments = drawn(dtype, queries) | {"attn_mask": torch.arange(27) != 1} | options
    want = results(kernel, with_grad(arguments, "qkv"))
    arguments["k"][:, 1, :, 0] = poison
    assert_same(results(kernel, with_grad(arguments, "qkv")), want)


@any_dtype
@decode_and_prefill
def test_a_nan_key_reaches_only_the_queries_that_see_it(kernel, dtype, queries):
    arguments = drawn(dtype, queries, 100)
    arguments["k"][0, -1, 0, 3] = torch.nan
    want = torch.zeros(2, queries, 4, 8, dtype=torch.bool)
    want[0, -1, :2] = True
    assert_same(kernel(**arguments, causal=True).isnan(), want)


@any_dtype
@decode_and_prefill
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 3.0}, {"scale": 0.0}, {"sinks": torch.ones(4)}]
)
@pytest.mark.parametrize(("tensor", "row"), [("q", 1), ("k", 0), ("k", 700), ("k", -1)])
def test_a_nan_that_is_attended_comes_out(kernel, dtype, queries, options, tensor, row):
    arguments = drawn(dtype, queries, 1100, batch=1)
    arguments[tensor][:, row, :, -1] = torch.nan
    out, lse = kernel(**arguments, **options, return_lse=True)
    rows = (torch.arange(queries) == row) | (tensor == "k")
    assert_same(out.isnan(), rows[:, None, None].expand_as(out))
    assert_same(lse.isnan(), rows.expand_as(lse))


@decode_and_prefill
@pytest.mark.parametrize(
    "hiding", [torch.arange(27) != 5, (torch.arange(27) != 5).float().log()], ids=["bool", "float"]
)
def test_a_hidden_key_weighs_exactly_nothing(kernel, queries, hiding):
    arguments = drawn("float32", queries)
    arguments["v"].zero_()[:, 5] = 3e38
    assert not kernel(**arguments, attn_mask=hiding).any()


@any_dtype
@decode_and_prefill
@pytest.mark.parametrize(
    "options",
    [{"scale": -30.0}, {"scale": 1e4}, {"scale": 1e-30}, {"softcap": 1e4}, {"softcap": 1e-3}],
    ids=str,
)
def test_extreme_scales_and_caps(name, dtype, queries, options):
    arguments = drawn(dtype, queries, 130) | options
    if dtype == "float16" and options.get("scale") == 1e4:
        arguments["scale"] = 1e3  # the textbook's own scores must fit
    assert_conforms(name, arguments, dtype, grad="v")


@decode_and_prefill
@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_keep_rising_or_falling(name, queries, direction):
    ramp = direction * 0.5 * torch.arange(1200.0) - 1000
    assert_conforms(name, drawn("float32", queries, 1200) | {"attn_mask": ramp}, "float32", "qkv")


@decode_and_prefill
def test_float16_is_accumulated_in_float32(kernel, queries):
    q = torch.full((1, queries, 1, 64), 200.0, dtype=torch.float16)  # each score is 320,000
    k, v = q[:, :1].expand(1, 3000, 1, 64), torch.full((1, 3000, 1, 4), 6e4, dtype=torch.float16)
    assert_same(kernel(q, k, v), v[:, :queries])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_long_row_is_summed_accurately(queries):
    arguments = drawn("float32", queries, 40_000, batch=1, heads=(1, 1), dim=16)
    arguments["v"] += 3
    assert_conforms("flash_attention_cpu", arguments | {"return_lse": True}, "float32", "qkv")


def test_unused_cache_slots_may_hold_nan(kernel):
    arguments = drawn("float16", 1, 3, heads=(1, 1), dim=64)
    arguments["seq_len_info_kv"] = SeqLenInfo.from_lengths([1, 3])
    want = kernel(**arguments)
    arguments["k"][0, 1:] = arguments["v"][0, 1:] = torch.nan
    assert_same(kernel(**arguments), want)
    assert_same(want[0], arguments["v"][0, :1])


def test_a_last_dimension_that_is_not_contiguous(name, draw):
    assert_conforms(name, {x: draw(1, 2, 8, 5).mT.transpose(1, 2) for x in "qkv"}, "float32", "qkv")


def test_one_tensor_as_q_k_and_v(kernel, draw):
    x = draw(2, 40, 2, 8).requires_grad_()
    apart = results(kernel, with_grad(dict.fromkeys("qkv", x), "qkv"))
    shared = results(lambda x: kernel(x, x, x), {"x": x})
    torch.testing.assert_close(shared, [apart[0], sum(apart[1:])])


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_of_the_incoming_gradients(attention, seed):
    call = RandomCall(seed)
    arguments = with_grad(inputs(call.draw), "qkv")
    outputs = attention(**arguments, return_lse=True)
    seeds = [call.values(*out.shape).to(out.dtype) for out in outputs]
    seeds[0] = seeds[0] if seed else seeds[0][0, 0, 0, 0].expand_as(seeds[0])  # as from sum()
    got, want = (
        torch.autograd.grad(outputs, list(arguments.values()), given, retain_graph=True)
        for given in (seeds, [x.clone(memory_format=torch.contiguous_format) for x in seeds])
    )
    assert_same(got, want)


def far_apart(tensor, dim):
    """The same values, spanning 2**32 elements along `dim`; the gaps take no real memory."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = math.ceil(2**32 / (tensor.shape[dim] - 1))
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    size = (2**32 + 2 * tensor.numel()) * tensor.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.fixture
def in_this_process(runner):
    if runner:
        pytest.skip("the gaps would be sent to the target too")


@pytest.mark.usefixtures("in_this_process")
@decode_and_prefill
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", range(4))
def test_offsets_past_32_bits(draw, queries, dtype, dim):
    mask = draw.bools(2, 4, queries, 27) if dtype == "bfloat16" else draw(2, 4, queries, 27)
    arguments = drawn(dtype, queries) | {"attn_mask": mask}
    arguments = {key: far_apart(value, dim) for key, value in arguments.items()}
    assert_conforms("flash_attention_cpu", arguments, dtype, "qkv")


@pytest.mark.usefixtures("in_this_process")
def test_a_paged_cache_past_32_bits(attention):
    q, k, v = drawn("bfloat16", 1, 6, batch=1).values()
    caches = [far_apart(torch.zeros(3, 4, 2, 8, dtype=q.dtype), 0) for _ in "kv"]
    slots, table = torch.tensor([8, 9, 10, 11, 4, 5]), torch.tensor([[2, 1]], dtype=torch.int32)
    KernelLoader().load("kv_cache_write_cpu")(k[0], v[0], *caches, slots.int())
    out = KernelLoader().load("paged_attention_cpu")(q, *caches, table, torch.tensor([6]))
    assert_same(caches[0][2], k[0, :4])
    torch.testing.assert_close(out, attention(q, k, v))
