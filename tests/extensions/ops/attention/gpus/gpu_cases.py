"""Calls that the GPU kernels are known to trip on, and random ones."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.ops.attention.samples.cases import CASES, attention_case


def packed_case(name, lengths_q, lengths_k, heads=(4, 2), dim=16, **options):
    return attention_case(
        name,
        *(1, sum(lengths_q), sum(lengths_k), heads, dim),
        edit=lambda arguments: {x: arguments[x][0] for x in "qkv"},
        seq_len_info_q=SeqLenInfo.from_lengths(lengths_q),
        seq_len_info_kv=SeqLenInfo.from_lengths(lengths_k),
        **options,
    )


def _misaligned(arguments):
    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)

    return {x: shifted(arguments[x]) for x in "qkv"}


def _holes(batch, width):
    return lambda draw: SeqLenInfo.materialize(draw.bools(batch, width))


def _slopes(*shape):
    return lambda draw: draw(*shape, std=0.1).abs()


def _sinks(draw):
    return draw(4)


_SMALL = (2, 9, 13, (4, 2), 16)
_TALL = (2, 30, 6, (4, 2), 16)
_NONE = SeqLenInfo.from_lengths([0, 0])

TRAPS = (
    attention_case("misaligned", *_SMALL, edit=_misaligned),
    attention_case("split_head", 1, 9, 13, (2, 2), 192, value_dim=128, causal=True),
    attention_case("wide_head", 1, 9, 13, (2, 2), 256),
    attention_case("scale_tiny", *_SMALL, scale=1e-60, causal=True),
    attention_case("huge_window", *_SMALL, window=(2**31 - 2, 2**31 - 2)),
    attention_case("diagonal_only", *_SMALL, window=(0, 5), causal=True),
    attention_case("tall_window", *_TALL, window=(2, 8), return_lse=True),
    attention_case("tall_left_window", *_TALL, window=(2, None)),
    attention_case("tall_causal_window", *_TALL, window=(2, 0), causal=True),
    attention_case("tall_lse", *_TALL, causal=True, return_lse=True),
    attention_case("tall_sinks", *_TALL, causal=True, sinks=_sinks, grad=("sinks",)),
    attention_case("causal_alibi_lse", *_SMALL, causal=True, alibi_slopes=_slopes(4), return_lse=1),
    attention_case("all_padding", *_SMALL, seq_len_info_q=_NONE, return_lse=True),
    attention_case("all_keys_padding", *_SMALL, seq_len_info_kv=_NONE),
    attention_case(
        "holes_lse", *_SMALL, seq_len_info_q=_holes(2, 9), seq_len_info_kv=_holes(2, 13),
        causal=True, return_lse=True,
    ),
    attention_case(
        "holes_sinks", *_SMALL, seq_len_info_q=_holes(2, 9), seq_len_info_kv=_holes(2, 13),
        sinks=_sinks, grad=("sinks",), return_lse=True,
    ),
    packed_case("packed_decode_with_gap", [1, 0, 1], [7, 3, 9]),
    packed_case("packed_tall", [20, 4, 0, 3], [5, 0, 6, 8], causal=True),
    packed_case("packed_tall_window", [20, 4], [5, 6], window=(1, 7)),
    packed_case("packed_causal_window", [9, 4], [5, 16], window=(2, 0), causal=True),
    packed_case("packed_apart", [5, 0], [0, 6]),
    packed_case("packed_alibi", [5, 9], [7, 9], alibi_slopes=_slopes(2, 4)),
)  # fmt: skip

ADAPTER_CASES = (*(case for case in CASES if not case.extreme), *TRAPS)


def examples(count):
    """Settings for a property test whose fixtures need no reset between examples."""
    shared = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=shared
    )


@st.composite
def random_cases(draw, longest, causal_windows=False, **choices):
    """`choices` are strategies for further options."""
    batch = draw(st.integers(1, 3))
    lengths_q, lengths_k = (
        draw(st.lists(st.integers(0, longest), min_size=batch, max_size=batch)) for _ in "qk"
    )
    heads, dim = draw(st.sampled_from([(1, 1), (2, 1), (4, 2)])), draw(st.integers(4, 40))
    side = st.integers(-1, longest)
    window = draw(st.none() | st.tuples(side, side))
    options = {
        "value_dim": draw(st.sampled_from([dim, 8])),
        "scale": draw(st.sampled_from([None, 0.0, -0.2, 0.3])),
        "window": window,
        "causal": draw(st.booleans()) or (causal_windows and window is not None),
        **{name: draw(strategy) for name, strategy in choices.items()},
    }
    form = draw(st.sampled_from(["dense", "packed", "padded"]))
    if form == "packed":
        return packed_case(form, lengths_q, lengths_k, heads, dim, **options)
    if form == "padded":
        options["seq_len_info_q"] = SeqLenInfo.from_lengths(lengths_q)
        options["seq_len_info_kv"] = SeqLenInfo.from_lengths(lengths_k)
    return attention_case(form, batch, max(lengths_q), max(lengths_k), heads, dim, **options)
