"""Random attention calls with the options that a mask and a bias can express."""

import torch
from hypothesis import strategies as st

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION
from kernel_loader.extensions.ops.attention.samples.textbook import textbook

SIDES = st.sampled_from([None, 0, 1, 5, 30, 2**30])


@st.composite
def adapter_calls(draw, longest=40):
    """Float32 arguments by name."""
    tensor = Draw(draw(st.integers(0, 99)), torch.float32)
    length = st.integers(0, longest) | st.sampled_from([1, 2, longest])
    layout = draw(st.sampled_from(["dense", "dense", "packed", "padded", "holes"]))
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    heads, dim, value_dim = kv_heads * group, draw(st.sampled_from([4, 7])), draw(st.integers(3, 8))
    same = draw(st.booleans())
    lengths_q = draw(st.lists(length, min_size=batch, max_size=batch))
    lengths_k = lengths_q if same else draw(st.lists(length, min_size=batch, max_size=batch))
    queries, keys = max(lengths_q), max(lengths_k)
    packed = layout == "packed"
    rows_q, rows_k = ((sum(n),) if packed else (batch, max(n)) for n in (lengths_q, lengths_k))
    call = {
        "q": tensor(*rows_q, heads, dim),
        "k": tensor(*rows_k, kv_heads, dim),
        "v": tensor(*rows_k, kv_heads, value_dim),
        "causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, None, 0.0, -0.4, 0.3])),
        "window": draw(st.none() | st.tuples(SIDES, SIDES)),
    }
    if layout == "holes":
        infos = [SeqLenInfo.materialize(tensor.bools(batch, n)) for n in (queries, keys)]
    else:
        infos = [SeqLenInfo.from_lengths(n) for n in (lengths_q, lengths_k)]
    if layout != "dense":
        call.update(seq_len_info_q=infos[0], seq_len_info_kv=infos[0 if same else 1])
    if draw(st.integers(0, 3)) == 3:
        shape = draw(st.sampled_from([(heads,), (batch, heads)]))
        call["alibi_slopes"] = tensor(*shape, std=0.1).abs()
    if not packed and (kind := draw(st.sampled_from([None, "bool", "float"]))):
        shape = [draw(st.sampled_from([1, size])) for size in (batch, heads, queries, keys)]
        shown = tensor.bools(*shape)
        call["attn_mask"] = shown if kind == "bool" else tensor(*shape).where(shown, -torch.inf)
    return call


def assert_adapts(implementation, call, grad=("q", "k", "v")):
    """For a backend's own function, which takes checked arguments, on CPU tensors."""

    def public(**arguments):
        _, args, options = FLASH_ATTENTION._contract().bind(**arguments)
        return implementation(*args, **options)

    assert mismatches(public, textbook, with_grad(call, grad), "float32") == []
