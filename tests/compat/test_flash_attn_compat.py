"""The functions of flash-attn, against attention in float64."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import record_calls
from kernel_loader.compat import flash_attn as fa
from kernel_loader.compat.flash_attn import bert_padding, flash_attn_interface
from kernel_loader.compat.flash_attn.bert_padding import pad_input, unpad_input
from tests.support.accelerator import Graph, as_accelerator, waits
from tests.support.dropins import OURS, assert_near, assert_same_gradients, exact_attention

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.05])
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, 1), "softmax_scale": 0.5},
    {"causal": True, "window_size": (3, 5), "softcap": 1.5},
    {"alibi_slopes": SLOPES},
]
_NAMES = {"window_size": "window", "softmax_scale": "scale", "alibi_slopes": "slopes"}


def exact(queries, keys, values, options):
    """Each sequence's `(out, lse)`, regrouped as all outputs and all lses."""
    renamed = {_NAMES.get(name, name): value for name, value in options.items()}
    sequences = zip(queries, keys, values, strict=True)
    return zip(*(exact_attention(*sequence, **renamed) for sequence in sequences), strict=True)


def place(on_device):
    return as_accelerator() if on_device else contextlib.nullcontext()


def totals(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("keys", [3, 9])
def test_whole_sequences(served, options, keys):
    q = torch.randn(2, 5, 4, 8, requires_grad=True)
    kv = torch.randn(2, keys, 2, 2, 8, requires_grad=True)
    outs, lses = exact(q, *kv.unbind(2), options)
    got, lse, _ = fa.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)
    assert served.names == {OURS}
    assert_near(got, torch.stack(outs))
    torch.testing.assert_close(lse, torch.stack(lses).float())
    assert_same_gradients(got, torch.stack(outs), (q, kv))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed_sequences(served, options):
    queries, keys = [3, 0, 6], [7, 2, 4]
    q = torch.randn(9, 4, 8, requires_grad=True)
    kv = torch.randn(13, 2, 2, 8, requires_grad=True)
    outs, _ = exact(q.split(queries), kv[:, 0].split(keys), kv[:, 1].split(keys), options)
    got = fa.flash_attn_varlen_kvpacked_func(q, kv, totals(queries), totals(keys), 6, 7, **options)
    assert served.names == {OURS}
    assert_near(got, torch.cat(outs))
    assert_same_gradients(got, torch.cat(outs), (q, kv))


def test_stacked_inputs_and_padding_helpers():
    qkv = torch.randn(2, 6, 3, 4, 8)
    real = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0]])
    tokens, indices, cu_seqlens, longest, used = unpad_input(qkv, real)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 6, 9], 6, [6, 3])
    out = fa.flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, longest, 0.0, None, True)
    out = pad_input(out, indices, 2, 6)
    assert_near(out[1, 2:5], exact_attention(*qkv[1, 2:5].unbind(1), causal=True)[0])
    assert_near(out[0], fa.flash_attn_qkvpacked_func(qkv, causal=True, deterministic=True)[0])
    assert not out[real == 0].any()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("longest", [5, 99])
def test_packed_queries_over_pages(on_device, longest):
    q, cache = torch.randn(5, 4, 8), torch.randn(4, 3, 2, 8)
    cache[1] = cache[0, 2] = torch.nan
    table, lengths = torch.tensor([[2, 0], [9, 9], [3, -1]], dtype=torch.int32), [5, 0, 3]
    keys = [torch.cat([cache[2], cache[0]])[:5], cache[3]]
    outs, _ = exact(q.split([4, 1]), keys, keys, {"causal": True})
    sizes = (totals([4, 0, 1]), totals(lengths), 4, longest)
    with place(on_device), waits() as waited:
        got = fa.flash_attn_varlen_func(q, cache, cache, *sizes, causal=True, block_table=table)
    assert_near(got, torch.cat(outs))
    assert not (on_device and waited)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [([[0], [2]], [3, 1], "block_table has an index outside"), ([[0], [1]], [4, 1], "room for")],
)
def test_bad_pages_are_refused(on_device, table, keys, message):
    q, cache, sizes = torch.randn(2, 4, 8), torch.randn(2, 3, 2, 8), (totals([1, 1]), totals(keys))
    with place(on_device), pytest.raises(RuntimeError if on_device else ValueError, match=message):
        fa.flash_attn_varlen_func(q, cache, cache, *sizes, 1, 4, block_table=torch.tensor(table))


@pytest.mark.parametrize(
    ("changes", "meaning"),
    [
        ({"window_size": torch.tensor([2, 1])}, {"window_size": (2, 1)}),
        ({"window_size": tuple(torch.tensor([2, 0]))}, {"window_size": (2, 0)}),
        ({"window_size": np.array([-1, 1])}, {"window_size": (-1, 1)}),
        ({"window_size": [np.int32(3), -7]}, {"window_size": (3, -1)}),
        ({"window_size": (-2, -2), "softcap": -1.0}, {}),
    ],
    ids=str,
)
def test_other_spellings_of_options(changes, meaning):
    q, k, v = torch.randn(3, 1, 6, 4, 8)
    (want,), _ = exact(q, k, v, meaning)
    sizes = (totals([6]), totals([6]), torch.tensor(6), np.int64(6))
    assert_near(fa.flash_attn_func(q, k, v, **changes)[0], want)
    assert_near(fa.flash_attn_varlen_func(q[0], k[0], v[0], *sizes, **changes), want)
    assert_near(fa.flash_attn_with_kvcache(q, k, v, **changes)[0], want)


@pytest.mark.parametrize(
    "window", [3, (1, 2, 3), torch.ones(2), torch.tensor(2), ("1", 2)], ids=str
)
def test_a_window_is_two_integers(window):
    with pytest.raises((TypeError, ValueError), match="window_size must be"):
        fa.flash_attn_func(*torch.randn(3, 1, 2, 1, 8), window_size=window)


def packed_truth(qkv, lengths):
    """Causal, with zeros for the tokens past the last sequence."""
    parts = (x.split(lengths) for x in qkv[: sum(lengths)].unbind(1))
    outs, _ = exact(*parts, {"causal": True})
    return torch.cat([*outs, outs[0].new_zeros(len(qkv) - sum(lengths), *qkv.shape[2:])])


def packed(qkv, cu_seqlens, longest=6):
    return fa.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True)


@pytest.mark.parametrize("on_device", [False, True])
def test_tokens_past_the_last_total_give_zeros(on_device):
    qkv = torch.randn(12, 3, 2, 8).index_fill(0, torch.tensor([9, 11]), torch.nan).requires_grad_()
    with place(on_device):
        got, want = packed(qkv, totals([3, 0, 6])), packed_truth(qkv, [3, 0, 6])
        assert_near(got, want)
        assert_same_gradients(got, want, (qkv,))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_packed_sequences_compile_whole(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(packed, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for step, lengths in enumerate(([3, 0, 0, 6], [5, 2, 1, 0], [1] * (4 + dynamic))):
        qkv = torch.randn(9 + step * dynamic, 3, 2, 8, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, want = (
                compiled(qkv, totals(lengths), 6 + step * dynamic),
                packed_truth(qkv, lengths),
            )
        assert_near(got, want)
        assert_same_gradients(got, want, (qkv,))


def test_a_graph_of_packed_sequences_replays_with_new_lengths():
    qkv, cu_seqlens = torch.randn(9, 3, 2, 8), totals([3, 6])
    with as_accelerator():
        graph = Graph(lambda: packed(qkv, cu_seqlens))
    for lengths in ([5, 4], [0, 2]):
        cu_seqlens.copy_(totals(lengths))
        assert_near(graph.replay(), packed_truth(qkv, lengths))


def test_the_other_padding_helpers():
    x = torch.randn(2, 5, 3, requires_grad=True)
    lengths = torch.tensor([[2, 1, 0, 0, 0], [5, 0, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert torch.equal(tokens, torch.cat([x[0, :3], x[1]]))
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 2, 3, 8], torch.int32, 5)
    rows, residual = bert_padding.index_first_axis_residual(x.flatten(0, 1), indices)
    put_back = bert_padding.index_put_first_axis(rows, indices, 10)
    counts = torch.tensor([2.0, 2, 2, 1, 1, 2, 2, 2, 2, 2]).view(2, 5, 1).expand_as(x)
    assert torch.equal((put_back + residual).view_as(x), x * counts)
    assert torch.equal(torch.autograd.grad((put_back + residual).sum(), x)[0], counts)
    with pytest.raises(ValueError, match="a row of over 5 tokens"):
        bert_padding.unpad_input_for_concatenated_sequences(x, lengths * 2)


def test_the_module_is_laid_out_as_flash_attn():
    assert fa.__version__.startswith("2.8.")
    assert all(getattr(flash_attn_interface, name) is getattr(fa, name) for name in fa.__all__)


def rotated(x, positions, angles, interleaved):
    """Pairs of the first four features, turned as complex numbers."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[positions, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    layout=st.sampled_from(["rows", "chosen rows", "pages"]),
    starts=st.lists(st.integers(0, 9), min_size=2, max_size=2),
    queries=st.integers(1, 3),
    append=st.booleans(),
    leftpad=st.booleans(),
    interleaved=st.sampled_from([None, True, False]),
    options=st.sampled_from(OPTIONS),
    with_lse=st.booleans(),
    on_device=st.booleans(),
)
def test_caches(
    layout, starts, queries, append, leftpad, interleaved, options, with_lse, on_device
):
    torch.manual_seed(0)
    where = {
        "rows": {},
        "chosen rows": {"cache_batch_idx": torch.tensor([2, 0], dtype=torch.int32)},
        "pages": {"block_table": torch.tensor([[7, 1, 4], [0, 8, 2]], dtype=torch.int32)},
    }[layout]
    blocks = next(iter(where.values()), torch.arange(2)).view(2, -1)
    caches = torch.full((2, 9, 4, 2, 8) if layout == "pages" else (2, 3, 12, 2, 8), torch.nan)
    firsts = [start // 2 if leftpad else 0 for start in starts]
    logical = torch.full((2, 2, 12, 2, 8), torch.nan)  # k or v, sequence, position
    for row, (first, start) in enumerate(zip(firsts, starts, strict=True)):
        logical[:, row, first:start] = torch.randn(2, start - first, 2, 8)
    caches[:, blocks] = logical.unflatten(2, (blocks.shape[1], -1))

    q, new, angles = (
        torch.randn(2, queries, 4, 8),
        torch.randn(2, 2, queries, 2, 8),
        torch.randn(12, 2),
    )
    given = dict(where, cache_seqlens=torch.tensor(starts, dtype=torch.int32))
    if leftpad:
        given["cache_leftpad"] = torch.tensor(firsts, dtype=torch.int32)
    if append:
        given.update(k=new[0], v=new[1])
        if interleaved is not None:
            given.update(rotary_cos=angles.cos(), rotary_sin=angles.sin())
            given.update(rotary_interleaved=interleaved)
    with place(on_device), waits() if on_device else contextlib.nullcontext() as waited:
        got = fa.flash_attn_with_kvcache(
            q, *caches, **given, **options, return_softmax_lse=with_lse
        )
    assert not waited

    for row, (first, start) in enumerate(zip(firsts, starts, strict=True)):
        end, own_q = start + queries * append, q[row]
        logical[:, row, start:end] = new[:, row, : end - start]
        if "rotary_cos" in given:
            positions = torch.arange(start, end)
            logical[0, row, start:end] = rotated(new[0, row], positions, angles, interleaved)
            ordered = "causal" in options or "window_size" in options
            own_q = rotated(own_q, positions if ordered else positions[:1], angles, interleaved)
        (want,), (lse,) = exact([own_q], *logical[:, row, None, first:end], options)
        assert_near((got[0] if with_lse else got)[row], want)
        if with_lse:
            torch.testing.assert_close(got[1][row], lse.float())
    torch.testing.assert_close(caches[:, blocks].flatten(2, 3), logical, equal_nan=True)
    assert caches.isfinite().sum() == logical.isfinite().sum()


def test_decoding_uses_our_kernels(served):
    q, cache = torch.randn(2, 1, 4, 8), torch.randn(2, 6, 2, 8)
    whole = fa.flash_attn_with_kvcache(q, cache, cache)
    paged = fa.flash_attn_with_kvcache(q, cache, cache, block_table=torch.tensor([[0], [1]]))
    assert [call.extension for call in served] == [OURS, "paged_attention_cpu"]
    assert_near(whole, torch.stack(next(exact(q, cache, cache, {}))))
    assert_near(paged, whole)


def decoder(layout):
    """A step with rotary embeddings, and the caches on which it works."""
    table = {
        "rows": {},
        "padded rows": {"cache_leftpad": torch.tensor([0, 1])},
        "pages": {"block_table": torch.tensor([[3, 1], [0, 2]])},
    }[layout]
    angles = torch.randn(12, 2)
    options = dict(table, rotary_cos=angles.cos(), rotary_sin=angles.sin(), causal=True)

    def step(caches, new, lengths):
        return fa.flash_attn_with_kvcache(
            new[0], *caches, *new[1:], cache_seqlens=lengths, **options
        )

    return step, torch.randn(2, 4, 6, 2, 8)


@pytest.mark.parametrize("layout", ["rows", "padded rows", "pages"])
@pytest.mark.parametrize("tool", ["graph", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_recorded_step_follows_new_lengths(layout, tool):
    (step, caches), new = decoder(layout), torch.randn(3, 2, 1, 2, 8)
    lengths = torch.tensor([2, 3], dtype=torch.int32)
    torch.compiler.reset()
    if tool == "graph":
        with as_accelerator(), record_calls() as calls:
            graph = Graph(lambda: step(caches, new, lengths))
        assert {"paged_attention_cpu", "kv_cache_write_cpu"} <= calls.counts.keys()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager") if tool != "graph" else None
    for values in ([5, 1], [0, 4]):
        lengths.copy_(torch.tensor(values))
        others = caches.clone()
        want = step(others, new.normal_(), lengths)
        assert_near(compiled(caches, new, lengths) if compiled else graph.replay(), want)
        assert torch.equal(caches, others)


def test_a_length_that_is_an_integer_needs_no_wait():
    (step, caches), new = decoder("rows"), torch.randn(3, 2, 2, 2, 8)
    want = step(caches.clone(), new, torch.tensor([3, 3]))
    with as_accelerator(), waits() as waited:
        got = step(caches, new, 3)
    assert_near(got, want)
    assert not waited


def test_many_queries_that_are_already_in_the_cache():
    q, (k, v), lengths = torch.randn(2, 17, 4, 8), torch.randn(2, 2, 20, 2, 8), [19, 5]
    outs, _ = exact(q, *([x[b, :n] for b, n in enumerate(lengths)] for x in (k, v)), OPTIONS[1])
    given = {"cache_seqlens": torch.tensor(lengths), "causal": True}
    with as_accelerator(), waits() as waited:
        got = fa.flash_attn_with_kvcache(q, k, v, **given)
    assert_near(got, torch.stack(outs))
    assert not waited


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": torch.tensor([1, 6])}, "cache_seqlens is negative, or too large"),
        ({"cache_seqlens": torch.tensor([1, -1])}, "cache_seqlens is negative, or too large"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx has an index outside"),
        ({"block_table": torch.tensor([[0], [-1]])}, "block_table has an index outside"),
        ({"cache_leftpad": torch.tensor([0, 3])}, "cache_leftpad"),
        ({"rotary_cos": torch.ones(2, 2), "rotary_sin": torch.ones(2, 2)}, "too few positions"),
    ],
)
def test_a_bad_index_on_a_device_fails_an_assertion(changes, message, monkeypatch):
    cache, new = torch.zeros(2, 6, 2, 8), torch.ones(2, 1, 2, 8)
    given = {"k": new, "v": new, "cache_seqlens": torch.tensor([2, 2]), **changes}
    with as_accelerator():
        with pytest.raises(RuntimeError, match=message):
            fa.flash_attn_with_kvcache(new, cache, cache, **given)
        monkeypatch.setattr(torch, "_assert_async", lambda *_: None)  # as if it came too late
        with contextlib.suppress(ValueError):
            fa.flash_attn_with_kvcache(new, cache, cache, **given)
    assert not cache.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 6}, "room for 6"),
        ({"cache_seqlens": None}, "cache_seqlens is needed"),
        ({"cache_seqlens": torch.tensor([1, -1])}, "cache_seqlens has a negative"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx has an index outside"),
        ({"block_table": torch.tensor([[0], [-1]])}, "block_table has an index outside"),
        ({"cache_leftpad": torch.tensor([0, 3])}, "cache_leftpad"),
        ({"v": None}, "k and v must be given together"),
        ({"v": torch.ones(2, 1, 2, 8).half()}, "v has dtype float16"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"rotary_cos": torch.ones(2, 2), "rotary_sin": torch.ones(2, 2)}, "at least 3 positions"),
        ({"rotary_cos": torch.ones(8, 2)}, "rotary_sin"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(changes, message):
    cache, new = torch.zeros(2, 6, 2, 8), torch.ones(2, 1, 2, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        fa.flash_attn_with_kvcache(
            new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 2, **changes}
        )
    assert not cache.any()


def test_what_cannot_be_honoured_raises():
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(ValueError, match="return_attn_probs"):
        fa.flash_attn_func(q, q, q, dropout_p=0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="deterministic"):
        fa.flash_attn_func(*[q.to("meta").requires_grad_()] * 3, deterministic=True)
    with pytest.raises(ValueError, match="max_seqlen_q"):
        fa.flash_attn_varlen_func(q[0], q[0], q[0], totals([4]), totals([4]), 3, 4)
    with pytest.raises(ValueError, match="cu_seqlens_k covers 5 tokens"):
        fa.flash_attn_varlen_func(q[0], q[0], q[0], totals([4]), totals([5]), 4, 5)
    with pytest.raises(ValueError, match=r"qkv has shape .* needs \(B, S, 3, H, D\)"):
        fa.flash_attn_qkvpacked_func(q)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: torch.from_numpy(x.numpy())])
@pytest.mark.parametrize("starts", [[2, 2], [2, 1]])
def test_new_keys_and_values_may_be_views_of_the_caches(view, starts):
    q, (k_cache, v_cache) = torch.randn(2, 2, 1, 8), torch.randn(2, 2, 5, 1, 8)
    k, v = view(k_cache[:, 1:3]), view(k_cache[:, 2:4])
    want_k, want_v = k_cache.clone(), v_cache.clone()
    for row, start in enumerate(starts):
        want_k[row, start : start + 2], want_v[row, start : start + 2] = k[row], v[row]
    fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=torch.tensor(starts))
    assert torch.equal(k_cache, want_k)
    assert torch.equal(v_cache, want_v)
