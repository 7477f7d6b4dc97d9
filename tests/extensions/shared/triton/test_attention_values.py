"""The values of our Triton kernels, from Triton's interpreter. Needs TRITON_INTERPRET=1."""

import itertools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.samples.cases import CASES, attention_case
from tests.extensions.ops.attention.gpus.gpu_cases import TRAPS, examples, packed_case, random_cases
from tests.extensions.ops.attention.gpus.pretend import (
    TRITON,
    assert_compiles_to_the_same,
    case_named,
    check,
    load,
    refusal,
)
from tests.extensions.shared.triton.watching import Launches, Touched, poison_new_memory
from tests.support.conformance import assert_conforms
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted", "poisoned"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
poisoned = pytest.fixture(poison_new_memory, name="poisoned")

REFUSED = {
    "largest_head": "head size is 512",
    "large_scores_wide_head": "head size is 512",
    "padded_holes": "a mask together with seq_len_info",
}
SERVED = [case for case in (*CASES, *TRAPS) if case.name not in REFUSED]
# The half types differ only in their tiles, loads, products and stores.
IN_HALF = ("plain", "odd_head", "lowest_mask", "all_options", "packed_cross", "wide_head")
FLASH = "kernel_loader.extensions.ops.attention"


@pytest.fixture(autouse=True)
def _large_float32_tiles(request, monkeypatch):
    """The true ones take many times as long to interpret."""
    monkeypatch.setattr(f"{FLASH}.triton.tiling._tiles", {})
    if "true_tiles" not in request.node.name:
        tiles = dict.fromkeys((64, 128, 256), (128, 128, 4, 1))
        monkeypatch.setattr(f"{FLASH}.triton.tiling._FLOAT32", tiles)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(c, d) for c in SERVED for d in c.dtypes if d == "float32" or c.name in IN_HALF],
    ids=str,
)
def test_matches_float64(case, dtype):
    grad = [name for name in case.grad if name != "attn_mask"]
    decodes = case.name.startswith("decode")  # only a call with no gradient splits its keys
    assert_conforms(TRITON, case.arguments(dtype), dtype, () if decodes else grad)


@pytest.mark.parametrize("dim", [16, 80])
def test_float32_in_its_true_tiles(dim):
    check(TRITON, attention_case("tiles", 1, 70, 90, (1, 1), dim, window=(60, 5)), "float32")


def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(monkeypatch):
    from triton.runtime.errors import OutOfResources
    from triton.runtime.interpreter import InterpretedFunction

    def small_gpu(kernel, *arguments, **options):
        steps.append(arguments[-1])
        if arguments[-1] > most:
            raise OutOfResources(2, 1, "shared memory")
        run(kernel, *arguments, **options)

    run, steps, most = InterpretedFunction.run, [], 32
    monkeypatch.setattr(InterpretedFunction, "run", small_gpu)
    case = attention_case("fits", 1, 70, 70, (1, 1), 16, causal=True)
    for _ in range(2):
        check(TRITON, case, "float16", backward=False)
    assert steps == [64, 64, 64, 32, 32]
    most = 0
    with pytest.raises(OutOfResources):
        check(TRITON, case, "float16", backward=False)


@pytest.mark.parametrize(("name", "reason"), REFUSED.items())
def test_refuses_the_other_cases(name, reason):
    assert reason in refusal(TRITON, case_named(name), "float32")


OPTIONS = {"softcap": st.sampled_from([None, 3.0]), "return_lse": st.booleans()}


@examples(7)
@given(random_cases(150, **OPTIONS))
def test_random_calls_match_float64(case):
    with Touched() as touched:
        check(TRITON, case, "float16")
    assert not (touched.outside or touched.racing or touched.failed_assertions)


@examples(6)
@given(st.data())
def test_random_decoding_matches_float64(data):
    lengths_q = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=2))
    lengths_k = [data.draw(st.integers(0, 300)) for _ in lengths_q]
    lengths_q[0], lengths_k[0] = lengths_q[0] + 1, lengths_k[0] + 28
    heads = data.draw(st.sampled_from([(1, 1), (4, 2), (6, 1)]))
    options = {name: data.draw(choices) for name, choices in OPTIONS.items()}
    options["window"] = data.draw(st.tuples(st.integers(-1, 200), st.integers(-1, 3)))
    case = packed_case("packed", lengths_q, lengths_k, heads, **options)
    if data.draw(st.booleans()):
        infos = map(SeqLenInfo.from_lengths, (lengths_q, lengths_k))
        options.update(zip(("seq_len_info_q", "seq_len_info_kv"), infos, strict=True))
        case = attention_case("padded", len(lengths_q), 7, 328, heads, 16, **options)
    with Touched() as touched, Launches() as launches:
        check(TRITON, case, "bfloat16", backward=False)
    assert "decode" in launches.grids and not (touched.outside or touched.racing)


@pytest.mark.oldest_triton
@pytest.mark.parametrize("shape", [(2, 1, 1, 160), (1, 2, 140, 160), (140, 1)])
def test_a_mask_that_hides_or_shows_whole_blocks(shape):
    def coarse(draw):
        squares = draw.bools(*shape[:-2], -(-shape[-2] // 100), -(-shape[-1] // 70), true=0.5)
        mask = squares.repeat_interleave(100, -2).repeat_interleave(70, -1)
        mask = mask[..., : shape[-2], : shape[-1]]
        return mask if len(shape) == 2 or shape[0] == 2 else mask.half().log()

    case = attention_case("blocks", 2, 140, 160, (2, 1), 16, attn_mask=coarse, window=(135, 20))
    with Touched() as touched:
        check(TRITON, case, "float16")
    assert not (touched.outside or touched.racing)


def products(queries, **options):
    with Launches() as launches:
        case = attention_case("skips", 1, queries, 512, (1, 1), 16, **options)
        check(TRITON, case, "float32", backward=queries > 1)
    return launches.products


@pytest.mark.parametrize("queries", [512, 1])
def test_hidden_blocks_are_skipped(queries):
    whole = products(queries)
    shown = products(queries, attn_mask=torch.arange(512) // 128 == 1)
    assert all(shown[kernel] <= count / 4 for kernel, count in whole.items())
    narrow = products(queries, window=(63, 0))
    assert all(narrow[kernel] < count / 2 for kernel, count in whole.items())


def test_nvidias_tanh_is_precise_enough_for_bfloat16(monkeypatch):
    """Its manual allows a relative error of 2**-11. This one always has that much."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def rough_tanh(builder, code, constraints, values, *rest):
        exact = np.tanh(values[0].data)
        error = np.where(exact.view(np.int32) % 2, 2**-11, -(2**-11)).astype(np.float32)
        result = TensorHandle(exact * (1 + error), values[0].dtype)
        return types.SimpleNamespace(get_result=lambda index: used.append(code) or result)

    used = []
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", rough_tanh)
    monkeypatch.setattr(f"{FLASH}.triton.problem._IS_COMPILED", True)
    for softcap, std in ((1.5, 1.0), (50.0, 1.0), (50.0, 5.0)):
        case = attention_case("cap", 1, 40, 50, (2, 1), 16, softcap=softcap, std=std, causal=True)
        check(TRITON, case, "bfloat16")
    assert used


def unread(totals_q, totals_k, longest, tokens=(24, 80)):
    arguments = packed_case("unread", tokens[:1], tokens[1:], (2, 1)).arguments("float16")
    for name, totals, most in zip(("q", "kv"), (totals_q, totals_k), longest, strict=True):
        totals = torch.tensor(totals, dtype=torch.int32)
        arguments[f"seq_len_info_{name}"] = SeqLenInfo._unread(totals, most)
    return arguments | {"causal": True, "return_lse": True}


def all_results(arguments, backward):
    arguments = with_grad(arguments, "qkv" if backward else "")
    out, lse = load(TRITON)(**arguments)
    leaves = [arguments[x] for x in "qkv"]
    return (
        out,
        lse.mT,
        *(torch.autograd.grad(out, leaves, torch.ones_like(out)) if backward else ()),
    )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("lengths_q", "lengths_k"), [([3, 0, 9], [30, 5, 41]), ([], [])])
def test_tokens_past_the_last_sequence_give_zeros(lengths_q, lengths_k, backward):
    totals = [[0, *itertools.accumulate(lengths)] for lengths in (lengths_q, lengths_k)]
    arguments = unread(*totals, longest=(10, 1000))
    ends = dict(q=sum(lengths_q), k=sum(lengths_k), v=sum(lengths_k))
    real = arguments | {name: arguments[name][:end].clone() for name, end in ends.items()}
    real["seq_len_info_q"] = SeqLenInfo.from_lengths(lengths_q)
    real["seq_len_info_kv"] = SeqLenInfo.from_lengths(lengths_k)
    for name, end in ends.items():
        arguments[name][end:] = torch.nan
    pairs = zip(all_results(arguments, backward), all_results(real, backward), strict=True)
    for (found, expected), rest in zip(pairs, (0, -torch.inf, 0, 0, 0), strict=False):
        torch.testing.assert_close(found[: len(expected)], expected)
        assert (found[len(expected) :] == rest).all()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "totals", [[2, 5, 9], [0, 9, 5], [0, -(2**31), 5], [0, 5, 2**31 - 1], [0, 2, 81]], ids=str
)
def test_bad_totals_assert_and_touch_nothing_outside(totals, side, backward):
    both = [[0, 4, 8], [0, 4, 8]]
    both[side] = totals
    with Touched() as touched:
        all_results(unread(*both, longest=(10, 80)), backward)
    assert touched.failed_assertions and not touched.outside


@pytest.mark.parametrize("longest", [10, 20], ids=["decode", "prefill"])
def test_recorded_launches_replay_with_new_lengths(longest):
    """As a CUDA graph does: the same grids, numbers and addresses."""
    arguments = unread([0, 10, 20], [0, 40, 80], (longest, 80))
    with Launches() as launches:
        replayed = load(TRITON)(**arguments)
    arguments["seq_len_info_q"].cu_seqlens.copy_(torch.tensor([0, 2, 11]))
    arguments["seq_len_info_kv"].cu_seqlens.copy_(torch.tensor([0, 70, 75]))
    launches.replay()
    torch.testing.assert_close(replayed, load(TRITON)(**arguments), rtol=0, atol=0)


def test_a_call_adds_no_operator_and_reads_nothing():
    cases = ("decode_static_cache", "all_options", "heads_first")
    calls = [case_named(name).arguments("float32") for name in cases]
    for arguments in (*calls, unread([0, 9], [0, 9], (20, 80))):
        with Launches(run=False), Operators() as operators:
            load(TRITON)(**arguments)
        assert operators.names == ["flash_attention"] and not operators.host_reads


def test_passes_the_self_check(monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "1")
    monkeypatch.setattr("kernel_loader._dispatch.self_check._outcomes", {})
    assert refusal(TRITON, case_named("packed_cross"), "bfloat16", backward=True) == ""


def small(**options):
    case = attention_case("small", 2, 20, 24, (2, 1), 16, value_dim=24, **options)
    return with_grad(case.arguments("float32"), "qkv")


def results(arguments):
    out = load(TRITON)(**arguments)
    return out, *torch.autograd.grad(out.square().sum(), [arguments[x] for x in "qkv"])


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_nan_under_a_bool_mask_has_no_effect(softcap):
    mask = (torch.arange(24) != 5) & (torch.arange(20) != 7)[:, None]
    clean, poisoned = (small(attn_mask=mask, softcap=softcap) for _ in range(2))
    poisoned["k"].detach()[:, 5] = poisoned["q"].detach()[:, 7] = torch.nan
    torch.testing.assert_close(results(poisoned), results(clean), rtol=0, atol=0)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_an_attended_nan_comes_out(softcap):
    arguments = small(causal=True, softcap=softcap, return_lse=True)
    arguments["k"].detach()[:, 14, :, 0] = torch.nan
    out, lse = load(TRITON)(**arguments)
    sees_it = torch.arange(20) >= 10
    assert (out.isnan() == sees_it[:, None, None]).all()
    assert (lse.isnan() == sees_it).all()


def test_a_row_of_the_lowest_float_stays_finite():
    mask = torch.full((20, 24), torch.finfo(torch.float32).min)
    assert all(x.isfinite().all() for x in results(small(attn_mask=mask)))


def test_backward_uses_the_dropout_pattern_of_forward():
    kernel, arguments = load(TRITON), small(dropout_p=0.25)
    q, k, v = (arguments[x] for x in "qkv")
    torch.manual_seed(1)
    kept = kernel(q, k, torch.eye(24)[None, :, None].expand_as(v), dropout_p=0.25) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert len(kept.flatten(0, 2).unique(dim=0)) > 70  # of 80 rows

    weights = (torch.einsum("bihd,bjd->bihj", q.double(), k[:, :, 0].double()) / 4).softmax(-1)
    out = torch.einsum("bihj,bjd->bihd", weights * kept / 0.75, v[:, :, 0].double()).float()
    torch.manual_seed(1)
    expected = (out, *torch.autograd.grad(out.square().sum(), (q, k, v)))
    torch.testing.assert_close(results(arguments), expected)


def test_dropout_replays_under_checkpointing():
    kernel, arguments, grads = load(TRITON), small(dropout_p=0.5), []
    for run in (kernel, lambda **given: checkpoint(kernel, use_reentrant=False, **given)):
        torch.manual_seed(2)
        grads.append(torch.autograd.grad(run(**arguments).square().sum(), arguments["q"]))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_second_derivative_is_refused():
    arguments = small()
    out = load(TRITON)(**arguments)
    (grad,) = torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="load flash_attention_reference"):
        grad.sum().backward()


@pytest.mark.parametrize("with_holes", ["seq_len_info_q", "seq_len_info_kv", None])
def test_each_side_may_be_padded_in_its_own_way(with_holes):
    infos = {
        name: SeqLenInfo.from_lengths([7, 3]) for name in ("seq_len_info_q", "seq_len_info_kv")
    }
    if with_holes:
        infos[with_holes] = SeqLenInfo.materialize(torch.arange(18).view(2, 9) % 4 != 1)
    sinks = torch.tensor([0.5, 95.0])  # whose exponential overflows
    case = attention_case("sides", 2, 9, 9, (2, 1), 16, causal=True, return_lse=True, **infos)
    assert_conforms(
        TRITON, case.arguments("float32") | {"sinks": sinks}, "float32", [*"qkv", "sinks"]
    )


def test_full_dropout_gives_zeros():
    assert not any(x.any() for x in results(small(dropout_p=1.0)))


def test_offsets_past_32_bits():
    """The storage is reserved, but only a few pages of it are touched."""
    arguments = attention_case("far", 1, 3, 3, (1, 1), 16).arguments("float16")
    far = torch.empty_strided((1, 3, 1, 16), (0, 2**30 + 16, 16, 1), dtype=torch.float16)
    arguments["k"] = far.copy_(arguments["k"])
    assert_conforms(TRITON, arguments, "float16", "qv")


@pytest.mark.parametrize("name", ["tall_sinks", "packed_alibi", "padded_right"])
def test_traces_under_torch_compile(name):
    assert_compiles_to_the_same(TRITON, case_named(name), "float32")


def test_one_graph_serves_many_lengths():
    torch._dynamo.reset()
    kernel, counter = load(TRITON), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(kernel, backend=counter, fullgraph=True)
    for size in range(3, 9):
        case = packed_case("growing", [size, 2 * size], [3 * size, size], heads=(1, 1))
        arguments = case.arguments("float32")
        assert torch.equal(compiled(**arguments), kernel(**arguments))
    assert counter.frame_count == 2  # the first is for fixed sizes


def test_compiled_code_rejects_lengths_that_miss_the_tokens():
    arguments = packed_case("short", [5, 4], [5, 4]).arguments("float32")
    arguments["q"] = arguments["q"][:-1]
    with pytest.raises(Exception, match="overrun the tokens"):
        torch.compile(load(TRITON), backend="aot_eager", fullgraph=True)(**arguments)


@pytest.mark.parametrize(("lengths", "reason"), [([21, 3], "overruns"), ([3, 3, 3], "rows")])
def test_compiled_code_rejects_lengths_that_leave_the_batch(lengths, reason):
    torch._dynamo.reset()
    arguments = small(seq_len_info_q=SeqLenInfo.from_lengths(lengths))
    with pytest.raises(Exception, match=reason):
        torch.compile(load(TRITON), backend="aot_eager", fullgraph=True)(**arguments)
