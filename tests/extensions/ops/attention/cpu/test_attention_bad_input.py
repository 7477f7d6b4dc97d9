"""Bad input gets an error that names the argument, before a kernel runs."""

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo, record_calls
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs

ones, lengths = torch.ones, SeqLenInfo.from_lengths
PACKED = {"q": ones(9, 4, 8), "k": ones(9, 2, 8), "v": ones(9, 2, 8)}

# Each replaces arguments of a good call: q (2, 20, 4, 8), k and v (2, 27, 2, 8).
BAD_CALLS = [
    ("q", TypeError, {"q": [[1.0]]}),
    ("v", TypeError, {"v": None}),
    ("q", ValueError, {"q": ones(20, 4, 8)}),
    ("k", ValueError, {"k": ones(2, 27, 2, 8, 1)}),
    ("k", ValueError, {"k": ones(1, 27, 2, 8)}),
    ("k", ValueError, {"k": ones(2, 27, 2, 4)}),
    ("v", ValueError, {"v": ones(2, 26, 2, 8)}),
    ("v", ValueError, {"v": ones(2, 27, 1, 8)}),
    ("v", ValueError, {"v": ones(2, 27, 2, 0)}),
    ("q", ValueError, {"q": ones(2, 20, 3, 8)}),
    ("q", ValueError, {"q": ones(2, 20, 33, 8)}),
    ("q", ValueError, {"q": ones(2, 20, 1, 8)}),
    ("q", ValueError, {"q": ones(2, 20, 0, 8)}),
    ("k", TypeError, {"k": ones(2, 27, 2, 8).half()}),
    ("q", TypeError, dict.fromkeys("qkv", ones(2, 5, 2, 8).long())),
    ("q", TypeError, dict.fromkeys("qkv", ones(2, 5, 2, 8).cfloat())),
    ("q", TypeError, dict.fromkeys("qkv", ones(2, 5, 2, 8).to(torch.float8_e5m2))),
    ("k", ValueError, {"k": ones(2, 27, 2, 8, device="meta")}),
    ("k", ValueError, {"q": ones(2, 20, 4, 8, device="meta")}),
    ("v", TypeError, {"v": ones(2, 27, 2, 8).to_sparse()}),
    ("attn_mask", TypeError, {"attn_mask": ones(27).long()}),
    ("attn_mask", TypeError, {"attn_mask": ones(27).byte()}),
    ("attn_mask", TypeError, {"attn_mask": ones(27).double()}),
    ("attn_mask", TypeError, {"attn_mask": True}),
    ("attn_mask", ValueError, {"attn_mask": ones(2, 27)}),
    ("attn_mask", ValueError, {"attn_mask": ones(2, 2, 20, 27)}),
    ("attn_mask", ValueError, {"attn_mask": ones(1, 1, 1, 1, 27)}),
    ("attn_mask", ValueError, {"attn_mask": ones(27, device="meta")}),
    ("origin_attn_mask", ValueError, {"origin_attn_mask": ones(28)}),
    ("origin_attn_mask", TypeError, {"origin_attn_mask": ones(27), "attn_mask": ones(27)}),
    ("dropout_p", ValueError, {"dropout_p": -0.1}),
    ("dropout_p", ValueError, {"dropout_p": 1.5}),
    ("dropout_p", ValueError, {"dropout_p": torch.nan}),
    ("dropout_p", TypeError, {"dropout_p": None}),
    ("scale", ValueError, {"scale": torch.inf}),
    ("scale", ValueError, {"scale": -1e39}),
    ("scale", TypeError, {"scale": "1"}),
    ("scale", TypeError, {"scale": ones((), requires_grad=True)}),
    ("causal", TypeError, {"causal": "no"}),
    ("return_lse", TypeError, {"return_lse": 0.5}),
    ("window", TypeError, {"window": 5}),
    ("window", TypeError, {"window": (2.5, 0)}),
    ("window", ValueError, {"window": (1, 2, 3)}),
    ("window", ValueError, {"window": (-2, 0)}),
    ("softcap", ValueError, {"softcap": -1.0}),
    ("softcap", ValueError, {"softcap": 1e39}),
    ("softcap", ValueError, {"softcap": 1e-40}),
    ("alibi_slopes", ValueError, {"alibi_slopes": ones(2)}),
    ("alibi_slopes", ValueError, {"alibi_slopes": ones(3, 4)}),
    ("alibi_slopes", TypeError, {"alibi_slopes": [1.0] * 4}),
    ("sinks", ValueError, {"sinks": ones(2, 4)}),
    ("sinks", TypeError, {"sinks": ones(4).long()}),
    ("seq_len_info_q", TypeError, {"seq_len_info_q": ones(20, 27).bool()}),
    ("seq_len_info_q", ValueError, {"seq_len_info_q": lengths([21, 3])}),
    ("seq_len_info_kv", ValueError, {"seq_len_info_kv": lengths([3, 3, 3])}),
    ("seq_len_info_kv", ValueError, {"seq_len_info_kv": SeqLenInfo.materialize(ones(2, 20))}),
    ("seq_len_info_q", ValueError, PACKED),
    ("seq_len_info_q", ValueError, PACKED | {"seq_len_info_q": lengths([3, 4])}),
    ("seq_len_info_q", ValueError, PACKED | {"seq_len_info_q": lengths([5, 5])}),
    ("seq_len_info_q", ValueError, PACKED | {"seq_len_info_kv": lengths([9])}),
    ("attn_mask", ValueError, PACKED | {"seq_len_info_q": lengths([9]), "attn_mask": ones(9)}),
]


@pytest.fixture
def no_backend_call():
    with record_calls() as calls:
        yield
    assert not calls.counts


@pytest.mark.parametrize(("argument", "error", "changes"), BAD_CALLS)
def test_a_bad_call_names_its_argument(attention, draw, no_backend_call, argument, error, changes):
    with pytest.raises(error, match=rf"\b{argument}\b"):
        attention(**inputs(draw) | changes)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("seqlens", {"seqlens": [3, -1]}),
        ("seqlens", {"seqlens": [1.5]}),
        ("cu_seqlens", {"cu_seqlens": torch.tensor([0, 5, 3])}),
        ("cu_seqlens", {"cu_seqlens": torch.tensor([1, 5])}),
        ("cu_seqlens", {"seqlens": [2], "cu_seqlens": torch.tensor([0, 3])}),
        ("max_seqlen", {"seqlens": [2, 9], "max_seqlen": 8}),
        ("indices", {"seqlens": [2], "indices": torch.tensor([0])}),
        ("indices", {"seqlens": [2], "indices": torch.tensor([-1, 0])}),
        ("indices", {"seqlens": [2], "indices": torch.tensor([1, 1])}),
    ],
)
def test_fields_of_seq_len_info_must_agree(field, fields):
    with pytest.raises((TypeError, ValueError), match=field):
        SeqLenInfo(**fields)


@pytest.mark.parametrize("field", ["cu_seqlens", "indices"])
@pytest.mark.parametrize("value", [-5, 10**6])
def test_offsets_changed_after_their_check_are_still_refused(attention, draw, field, value):
    info = SeqLenInfo.materialize(torch.arange(27).expand(2, 27) % 3)
    getattr(info, field)[-1] = value
    with pytest.raises(ValueError):
        attention(**inputs(draw), seq_len_info_kv=info)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (2**40, 2**70)},
        {"window": (2**31 - 2, 2**31 - 2)},
        {"softcap": 1e30},
        {"scale": 1e-50},
    ],
    ids=str,
)
def test_numbers_beyond_32_bits_keep_their_meaning(attention, draw, options):
    arguments = inputs(draw)
    want = textbook(**arguments, scale=options.get("scale"))
    torch.testing.assert_close(attention(**arguments, **options), want)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.Parameter,
        lambda x: x.as_subclass(Tagged),
        lambda x: torch._neg_view(-x),
        lambda x: torch._efficientzerotensor(x.shape),
    ],
    ids=["parameter", "subclass", "negated", "zero"],
)
@pytest.mark.parametrize("name", ["q", "v", "attn_mask", "sinks"])
def test_unusual_tensors_give_their_values(attention, draw, wrap, name):
    arguments = inputs(draw) | {"attn_mask": draw(27), "sinks": draw(4)}
    unusual = wrap(arguments[name])
    want = attention(**arguments | {name: torch.empty(unusual.shape).copy_(unusual.detach())})
    assert_same(attention(**arguments | {name: unusual}).as_subclass(torch.Tensor), want)


@pytest.mark.filterwarnings("ignore:kernel-loader")
def test_a_subclass_with_no_memory_of_its_own_falls_back(attention, draw):
    from torch.testing._internal.two_tensor import TwoTensor

    arguments = inputs(draw)
    doubled = {name: TwoTensor(x, x.clone()) for name, x in arguments.items()}
    with pytest.raises(NoKernelError, match="subclass"):
        attention(**doubled)
    out = KernelLoader().load("flash_attention")(**doubled)
    torch.testing.assert_close(out.a, attention(**arguments))


def test_a_tensor_whose_memory_was_released_is_refused(attention, draw):
    arguments = inputs(draw)
    arguments["k"].untyped_storage().resize_(0)  # as sharded training does
    with pytest.raises(ValueError, match="memory"):
        attention(**arguments)


@pytest.fixture(params=["cpu", "reference"])
def load(request):
    return lambda op: KernelLoader(strict=True).load(f"{op}_{request.param}")


def caches():
    return {"k_cache": torch.zeros(5, 4, 2, 8), "v_cache": torch.zeros(5, 4, 2, 8)}


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("block_table", torch.tensor([[0, 1], [2, 5]])),
        ("block_table", torch.tensor([[0, 1], [2, -1]])),
        ("block_table", torch.tensor([[0, 1], [2, 2**32 + 3]])),
        ("block_table", torch.tensor([[0, 1]])),
        ("block_table", ones(2, 2)),
        ("seq_lens", torch.tensor([3, 9])),
        ("seq_lens", torch.tensor([3, -1])),
        ("seq_lens", torch.tensor([3, 2**32 + 5])),
        ("seq_lens", torch.tensor([3, 2**63 - 1])),
        ("seq_lens", torch.tensor([3])),
        ("seq_lens", [3, 5]),
        ("k_cache", ones(5, 4, 2, 7)),
        ("v_cache", ones(5, 4, 2, 8).half()),
        ("v_cache", ones(4, 4, 2, 8)),
        ("q", ones(2, 1, 3, 8)),
    ],
)
def test_paged_attention_refuses_what_is_out_of_range(load, argument, value):
    good = {"block_table": torch.tensor([[0, 1], [2, 3]]), "seq_lens": torch.tensor([3, 5])}
    good |= caches() | {"q": ones(2, 1, 4, 8)}
    assert not load("paged_attention")(**good).any()
    with pytest.raises((TypeError, ValueError), match=argument):
        load("paged_attention")(**good | {argument: value})


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("slots", torch.tensor([0, 1, 20])),
        ("slots", torch.tensor([0, 1, -2])),
        ("slots", torch.tensor([0, 1, 2**32 + 2])),
        ("slots", torch.tensor([0, 1])),
        ("slots", ones(3)),
        ("k", ones(3, 1, 8)),
        ("v", ones(3, 2, 7)),
        ("v", ones(3, 2, 8).half()),
        ("v_cache", torch.zeros(4, 4, 2, 8)),
        ("v_cache", torch.zeros(1, 4, 2, 8).expand(5, 4, 2, 8)),
    ],
)
def test_a_refused_cache_write_changes_nothing(load, argument, value):
    call = caches() | {"k": ones(3, 2, 8), "v": ones(3, 2, 8), "slots": torch.tensor([0, 1, 19])}
    call[argument] = value
    with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b"):
        load("kv_cache_write")(**call)
    assert not call["k_cache"].any() and not call["v_cache"].any()
