"""Sample calls of `flash_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

__all__ = [
    "CASES",
    "as_packed",
    "attention_case",
    "lengths_info",
    "padding_mask",
    "probe",
    "textbook",
]


def attention_case(
    name: str,
    batch: int,
    queries: int,
    keys: int,
    heads: tuple[int, int],
    dim: int,
    *,
    value_dim: int | None = None,
    std: float = 1.0,
    edit: Callable[[Arguments], Arguments] | None = None,
    grad: tuple[str, ...] = (),
    extreme: bool = False,
    **options: Any,
) -> Case:
    """An option may be a function of the `Draw`; `edit` returns replacements for arguments."""

    def make(draw: Draw) -> Arguments:
        arguments = {
            "q": draw(batch, queries, heads[0], dim, std=std),
            "k": draw(batch, keys, heads[1], dim, std=std),
            "v": draw(batch, keys, heads[1], value_dim or dim),
            **{key: value(draw) if callable(value) else value for key, value in options.items()},
        }
        return arguments | (edit(arguments) if edit else {})

    return Case(name, make, ("q", "k", "v", *grad), extreme=extreme or std != 1.0)


def _each(change: Callable[[Tensor], Tensor]) -> Callable[[Arguments], Arguments]:
    return lambda arguments: {name: change(arguments[name]) for name in "qkv"}


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _slopes(*shape: int) -> Callable[[Draw], Tensor]:
    return lambda draw: draw(*shape, std=0.1, dtype=torch.float32).abs()


def _prefixes(width: int, *lengths: int) -> Callable[[Draw], Tensor]:
    return lambda draw: (torch.arange(width) < torch.tensor(lengths)[:, None]).to(draw.device)


def padding_mask(width: int, *lengths: int) -> Callable[[Draw], Tensor]:
    return lambda draw: _prefixes(width, *lengths)(draw)[:, None, None]


def _with_empty_rows(draw: Draw) -> Tensor:
    return draw.bools(2, 1, 37, 53) & draw.bools(2, 1, 37, 1)


def _additive(draw: Draw) -> Tensor:
    return draw(2, 1, 37, 53).masked_fill(~_with_empty_rows(draw), -torch.inf)


def _lowest(draw: Draw) -> Tensor:
    hidden = ~padding_mask(53, 53, 20)(draw)
    return draw(2, 1, 1, 53).masked_fill(hidden, torch.finfo(draw.dtype).min)


def lengths_info(*lengths: int) -> Callable[[Draw], SeqLenInfo]:
    return lambda draw: SeqLenInfo.from_lengths(torch.tensor(lengths, device=draw.device))


def _holes(batch: int, width: int) -> Callable[[Draw], SeqLenInfo]:
    return lambda draw: SeqLenInfo.materialize(draw.bools(batch, width))


def _nan_padding(arguments: Arguments) -> Arguments:
    def poison(name: str, info: Any) -> Tensor:
        rows = arguments[name].flatten(0, 1)
        kept = torch.full_like(rows, torch.nan).index_copy(0, info.indices, rows[info.indices])
        return kept.view_as(arguments[name])

    info_q, info_kv = arguments["seq_len_info_q"], arguments["seq_len_info_kv"]
    return {"q": poison("q", info_q), "k": poison("k", info_kv), "v": poison("v", info_kv)}


def _sinks(heads: int) -> Callable[[Draw], Tensor]:
    return lambda draw: draw(heads)


_case = attention_case
as_packed = _each(lambda x: x[0])
_SMALL = (2, 37, 53, (4, 2), 16)
_ALL_SCORE_OPTIONS: Arguments = dict(
    causal=True, window=(40, 0), softcap=5.0, alibi_slopes=_slopes(4), sinks=_sinks(4), scale=0.3
)

# fmt: off
CASES = (
    _case("plain", 2, 70, 70, (2, 2), 64),
    _case("ones", 1, 1, 1, (1, 1), 1),
    _case("long", 1, 600, 700, (1, 1), 32),
    _case("causal", 1, 300, 300, (2, 2), 40, causal=True),
    _case("causal_more_keys", *_SMALL, causal=True, return_lse=True),
    _case("causal_more_queries", 2, 53, 20, (2, 2), 16, causal=True),
    _case("grouped", 1, 45, 210, (6, 2), 24, causal=True),
    _case("odd_head", 1, 33, 35, (3, 1), 7, value_dim=13),
    _case("largest_head", 1, 20, 19, (1, 1), 512, return_lse=True),
    _case("scale_negative", *_SMALL, scale=-0.4, causal=True),
    _case("scale_zero", *_SMALL, scale=0.0, causal=True),
    _case("large_scores", *_SMALL, std=6.0, return_lse=True),
    _case("large_scores_one_query", 4, 1, 300, (2, 2), 128, std=4.0),
    _case("large_scores_wide_head", 1, 50, 50, (2, 2), 512, std=4.0),
    _case("no_batch", 0, 5, 5, (2, 2), 8),
    _case("no_queries", 2, 0, 5, (2, 2), 8),
    _case("no_keys", 2, 5, 0, (2, 2), 8),
    _case("no_keys_lse", 2, 20, 0, (2, 2), 8, return_lse=True, sinks=_sinks(2), grad=("sinks",)),
    _case("heads_first", *_SMALL, edit=_each(_heads_first)),
    _case("strided_head", *_SMALL, edit=_each(lambda x: x[..., 1::2])),
    _case("expanded", *_SMALL, edit=_each(lambda x: x[:1, :, :1].expand_as(x))),
    _case("padding_mask", 3, 40, 300, (2, 2), 32, attn_mask=padding_mask(300, 300, 131, 1)),
    _case("bool_mask", *_SMALL, attn_mask=_with_empty_rows, causal=True),
    _case("bool_mask_transposed", *_SMALL, attn_mask=lambda draw: draw.bools(4, 53, 37).mT),
    _case("query_mask", *_SMALL, attn_mask=lambda draw: draw.bools(37, 1), return_lse=True),
    _case("float_mask", *_SMALL, attn_mask=_additive),
    _case("lowest_mask", *_SMALL, attn_mask=_lowest),
    _case("bias", *_SMALL, attn_mask=lambda draw: draw(1, 4, 37, 53), grad=("attn_mask",)),
    _case("float32_key_bias", *_SMALL, attn_mask=lambda draw: draw(53, dtype=torch.float32),
          grad=("attn_mask",), causal=True),
    _case("window", 1, 290, 310, (2, 2), 16, window=(30, 7)),
    _case("causal_window", *_SMALL, window=(9, None), causal=True),
    _case("softcap", *_SMALL, softcap=1.5),
    _case("softcap_50", *_SMALL, softcap=50.0, causal=True),
    _case("alibi", *_SMALL, alibi_slopes=_slopes(2, 4)),
    _case("sinks", *_SMALL, sinks=_sinks(4), grad=("sinks",), attn_mask=_with_empty_rows,
          return_lse=True),
    _case("all_options", *_SMALL, **_ALL_SCORE_OPTIONS, attn_mask=_additive, return_lse=True,
          grad=("sinks", "attn_mask")),
    _case("packed", 1, 100, 100, (4, 2), 16, edit=as_packed, causal=True,
          seq_len_info_q=lengths_info(30, 0, 69, 1)),
    _case("packed_cross", 1, 50, 90, (4, 4), 16, edit=as_packed, **_ALL_SCORE_OPTIONS,
          return_lse=True,
          seq_len_info_q=lengths_info(30, 5, 0, 15), seq_len_info_kv=lengths_info(41, 0, 39, 10)),
    _case("padded_right", 3, 40, 40, (2, 2), 16, causal=True,
          seq_len_info_q=lengths_info(40, 0, 17)),
    _case("padded_keys_only", *_SMALL, seq_len_info_kv=_holes(2, 53), causal=True),
    _case("padded_holes", *_SMALL, seq_len_info_q=_holes(2, 37), seq_len_info_kv=_holes(2, 53),
          edit=_nan_padding, attn_mask=_additive, return_lse=True, **_ALL_SCORE_OPTIONS,
          grad=("sinks", "attn_mask"), extreme=True),
    _case("decode", 2, 1, 1100, (8, 2), 64),
    _case("decode_one_head", 1, 1, 1300, (1, 1), 40, value_dim=72, return_lse=True),
    _case("decode_few", 2, 5, 600, (6, 2), 32, causal=True),
    _case("decode_static_cache", 3, 1, 1200, (4, 2), 32, attn_mask=padding_mask(1200, 700, 3, 0)),
    _case("decode_all_options", 2, 3, 700, (4, 2), 16, **_ALL_SCORE_OPTIONS, return_lse=True,
          attn_mask=lambda draw: draw(2, 4, 3, 700)),
)
# fmt: on


def probe(call: Call) -> Case:
    """A tiny case with the call's options but dropout. Unequal sizes expose a wrong layout."""
    has = set(call.features)
    heads, queries, keys = 4, 7, 11
    dim, value_dim = call.limit("head_dims")
    choices: Arguments = {
        "causal": True,
        "scale": 0.7,
        "window": (3, 2),
        "softcap": 1.5,
        "alibi_slopes": _slopes(heads),
        "sinks": lambda draw: draw(heads) + 2,
        "return_lse": True,
        "seq_len_info_q": lengths_info(3, 4) if "packed" in has else lengths_info(7, 4, 5),
        "seq_len_info_kv": lengths_info(6, 5) if "packed" in has else lengths_info(9, 11, 6),
        "attn_mask": lambda draw: (
            draw(3, 1, queries, keys)
            if "float_mask" in has
            else draw.bools(3, 1, queries, keys) | (torch.arange(keys, device=draw.device) == 4)
        ),
    }
    grad = ("sinks", *(["attn_mask"] if "mask_grad" in has else []))
    return _case(
        "probe",
        1 if "packed" in has else 3,
        queries,
        keys,
        (heads, 2 if "gqa" in has else heads),
        dim,
        value_dim=value_dim,
        edit=as_packed if "packed" in has else None,
        grad=grad,
        **{option: choices[option] for option in call.options if option in choices},
    )
