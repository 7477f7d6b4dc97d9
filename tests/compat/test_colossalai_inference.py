"""`InferenceOpsLoader`, against float64 and caches that are filled a token at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kernel_loader.compat.colossalai import InferenceOpsLoader, _kv_cache
from tests.support.drawn import NARROW, seeded
from tests.support.dropins import assert_near, exact_attention

UNITS = {torch.float32: 2**-19, torch.float16: 2**-10, torch.bfloat16: 2**-7}
BLOCK, DIM = 4, 16

ops = InferenceOpsLoader().load()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def as_fp8(x):
    return x.to(torch.float8_e5m2)


class Caches:
    """Two copies in ColossalAI's layout: one for the adapter, and one that `put` fills."""

    def __init__(self, lengths, heads=2, dtype=torch.float32, x=4, spare=1):
        counts = [-(-length // BLOCK) for length in lengths]
        blocks = sum(counts) + spare
        self.tables = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
        for row, own in enumerate(torch.randperm(blocks)[spare:].split(counts)):
            self.tables[row, : len(own)] = own
        shapes = (blocks, heads, DIM // x, BLOCK, x), (blocks, heads, BLOCK, DIM)
        self.got = [torch.full(shape, 127, dtype=dtype) for shape in shapes]  # NaN, as fp8
        if dtype.is_floating_point:
            torch._foreach_mul_(self.got, torch.nan)
        self.want = [cache.clone() for cache in self.got]

    def put(self, sequence, position, key, value):
        if self.want[0].dtype == torch.uint8:
            key, value = (as_fp8(x).view(torch.uint8) for x in (key, value))
        block, offset = self.tables[sequence, position // BLOCK], position % BLOCK
        self.want[0][block, :, :, offset] = key.view(len(key), self.want[0].shape[2], -1)
        self.want[1][block, :, offset] = value

    def assert_same(self, tolerance=0):
        torch.testing.assert_close(self.got, self.want, rtol=0, atol=tolerance, equal_nan=True)


def rotated(x, cos, sin):
    turned = (
        torch.complex(*x.double().chunk(2, -1)) * torch.complex(cos.double(), sin.double())[:, None]
    )
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("on_the_host", [True, False])
@seeded(20)
@given(
    st.lists(st.integers(0, 13), min_size=1, max_size=3),
    *(st.integers(1, 3), st.integers(1, 2), st.sampled_from(NARROW)),
    *(st.sampled_from([4, 8, DIM]), st.sampled_from([1, 20]), st.booleans(), st.booleans()),
)
def test_prefill_then_decode(
    served, monkeypatch, on_the_host, prompts, heads, group, dtype, x, spare, fp8, alibi
):
    monkeypatch.setattr(_kv_cache, "is_on_the_host", lambda tensor: on_the_host)
    lengths, batch = ints(prompts) + 1, len(prompts)
    caches = Caches(lengths.tolist(), heads, torch.uint8 if fp8 else dtype, x, spare)
    sequences = [torch.randn(length, 2, heads, DIM).to(dtype) for length in lengths]
    for index, tokens in enumerate(sequences):
        for position, token in enumerate(tokens):
            caches.put(index, position, *token)

    old = torch.cat([tokens[:-1] for tokens in sequences]).unbind(1)
    starts = F.pad(ints(prompts).cumsum(0), (1, 0))
    ops.context_kv_cache_memcpy(*old, *caches.got, lengths - 1, starts, caches.tables, max(prompts))
    new = torch.stack([tokens[-1] for tokens in sequences]).unbind(1)
    ops.decode_kv_cache_memcpy(*new, *caches.got, lengths, caches.tables)
    caches.assert_same()

    query, out = torch.randn(2, batch, heads * group, DIM).to(dtype)
    slopes = torch.rand(heads * group) if alibi else None
    ops.flash_decoding_attention(
        *(out.flatten(1) if alibi else out, query, *caches.got, lengths, caches.tables),
        *(BLOCK, lengths.max(), None, None, None, slopes, 0.3),
    )
    assert served.names == {"kv_cache_write_cpu", "paged_attention_cpu"}
    for row, tokens in enumerate(sequences):
        k, v = (as_fp8(tokens) if fp8 else tokens).double().unbind(1)
        want, _ = exact_attention(query[row, None], k, v, scale=0.3, slopes=slopes)
        assert_near(out[row], want[0], 2 * UNITS[dtype])


@pytest.mark.parametrize("lengths", [[0, 0], [0, 5]])
def test_an_idle_row_of_the_batch_touches_nothing(lengths):
    caches, (key, value, out) = Caches([2, 5]), torch.randn(3, 2, 2, DIM)
    caches.tables[1, 1] = -1
    ops.decode_kv_cache_memcpy(key, value, *caches.got, ints(lengths), caches.tables)
    caches.assert_same()
    arguments = (ints([0, 0]), caches.tables, BLOCK, max(lengths), None, None, None, None, 1.0)
    ops.flash_decoding_attention(out, key, *caches.got, *arguments)
    assert out.eq(0).all()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("width", [DIM // 2, DIM])
def test_rotation_in_place_and_into_the_cache(served, dtype, width):
    fused = torch.randn(2, 4 + 2 + 2, DIM).to(dtype)
    query, key, value = fused.split([4, 2, 2], 1)
    angles = 6 * torch.rand(3, width)  # one row more than is needed
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    want = [rotated(x, cos[:2, : DIM // 2], sin[:2, : DIM // 2]) for x in (query, key)]

    copies = query.clone(), key.clone()
    ops.rotary_embedding(*copies, cos, sin, True)
    assert served.names == {"rotary_embedding_cpu"}
    for got, exact in zip(copies, want, strict=True):
        assert_near(got, exact, UNITS[dtype])

    caches, before = Caches([3, 9], dtype=dtype), key.clone()
    ops.rotary_embedding_and_cache_copy(
        query, key, value, cos, sin, *caches.got, ints([3, 9]), caches.tables, None
    )
    for row, position in enumerate([2, 8]):
        caches.put(row, position, want[1][row], value[row])
    caches.assert_same(4 * UNITS[dtype])
    assert_near(query, want[0], UNITS[dtype])
    assert torch.equal(key, before)


@pytest.mark.parametrize("dtype", NARROW)
def test_norms(served, dtype):
    x, residual, out = torch.randn(3, 5, 37).to(dtype)
    weight, total = torch.randn(37).to(dtype), (x.double() + residual.double()).to(dtype)

    def exact(rows):
        rows = rows.double()
        return rows / (rows.square().mean(1, keepdim=True) + 0.01).sqrt() * weight.double()

    ops.rms_layernorm(out, x, weight, 0.01)
    assert_near(out, exact(x), UNITS[dtype])
    ops.fused_add_rms_layernorm(x, residual, weight, 0.01)
    assert torch.equal(residual, total)
    assert_near(x, exact(total), UNITS[dtype])
    assert served.names == {"rms_norm_cpu", "add_rms_norm_cpu"}


@pytest.mark.parametrize(("shape", "result"), [((2, 1, 9), (1, 9)), ((6, 9), (3, 9))])
def test_silu_and_mul(served, shape, result):
    x = torch.randn(shape)
    gate, up = x.double().chunk(2)
    assert_near(ops.silu_and_mul(x), (gate * gate.sigmoid() * up).view(result))
    assert served.names == {"silu_and_mul_cpu"}


@pytest.mark.parametrize(
    ("is_prompts", "positions"), [(True, [0, 1, 2, 0, 1, None]), (False, [2, None, 1, None])]
)
def test_cos_and_sin_of_each_position(is_prompts, positions):
    tables, outs = torch.randn(2, 7, 5), torch.zeros(2, len(positions), 5)
    ops.get_cos_and_sin(*tables, *outs, ints([3, 0, 2]), 3, is_prompts)
    for row, position in enumerate(positions):
        assert outs[:, row].eq(0 if position is None else tables[:, position]).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_fp8_is_e5m2_and_saturates(dtype):
    values = torch.tensor([0, 1, -1.3, 2**-16, 6.5e4, -torch.inf, torch.nan], dtype=dtype)
    codes, back = torch.empty(7, dtype=torch.uint8), torch.empty_like(values)
    ops.convert_fp8(values, codes)
    ops.convert_fp8(codes, back)
    assert codes[:6].tolist() == [0x00, 0x3C, 0xBD, 0x01, 0x7B, 0xFB]
    assert back[:6].tolist() == [0, 1, -1.25, 2**-16, 57344, -57344] and back[6].isnan()
    with pytest.raises(TypeError, match="out has dtype"):
        ops.convert_fp8(values, back)


def test_autocast_changes_nothing():
    caches, (query, key, value) = Caches([1]), torch.randn(3, 1, 2, DIM)
    cos, sin, out = torch.ones(1, DIM), torch.zeros(1, DIM), torch.empty(1, 2, DIM)
    place = (*caches.got, ints([1]), caches.tables)
    with torch.autocast("cpu", torch.bfloat16):
        ops.rotary_embedding_and_cache_copy(query, key, value, cos, sin, *place, False)
        ops.flash_decoding_attention(out, query, *place, BLOCK, 1, None, None, None, None, 1.0)
    assert_near(out, value, 1e-6)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "words"),
    [
        ("sequence_lengths", lambda x: x + 99, ValueError, "sequence_lengths must be from 0 to 12"),
        ("sequence_lengths", lambda x: x[:1], ValueError, "sequence_lengths has 1 rows"),
        ("block_tables", lambda x: x + 99, ValueError, "names a block that the cache does not"),
        ("key_cache", lambda x: x.flatten(3), ValueError, "key_cache has shape"),
        ("value_cache", lambda x: x[:1].expand_as(x), ValueError, "value_cache must be made of"),
        ("value", lambda x: x.half(), TypeError, "value has dtype float16"),
        ("value", lambda x: x.to("meta"), ValueError, "value is on meta"),
        ("cos", lambda x: x[:, :3], ValueError, r"cos has shape \(2, 3\)"),
        ("query", lambda x: x[:1].expand_as(x), ValueError, "query is an expanded view"),
    ],
)
def test_a_bad_call_changes_nothing(name, spoil, error, words):
    caches = Caches([3, 5])
    arguments = dict(zip(("query", "key", "value"), torch.randn(3, 2, 2, DIM), strict=True))
    arguments |= dict(cos=torch.rand(2, DIM), sin=torch.rand(2, DIM))
    arguments |= dict(key_cache=caches.got[0], value_cache=caches.got[1])
    arguments |= dict(sequence_lengths=ints([3, 5]), block_tables=caches.tables)
    query, before = arguments["query"], arguments["query"].clone()
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=words):
        ops.rotary_embedding_and_cache_copy(*arguments.values(), False)
    caches.assert_same()
    assert torch.equal(query, before)


def test_a_length_beyond_the_stated_longest_is_an_error():
    caches, lengths, tokens = Caches([3, 5]), ints([3, 5]), torch.randn(8, 2, DIM)
    prompts = (tokens, tokens, *caches.got, lengths)
    with pytest.raises(ValueError, match="0 to 4, which is all that max_seq_len_in_batch"):
        ops.context_kv_cache_memcpy(*prompts, ints([0, 3, 8]), caches.tables, 4)
    with pytest.raises(ValueError, match="cu_seqlens must leave room"):
        ops.context_kv_cache_memcpy(*prompts, ints([0, 2, 8]), caches.tables, 5)
    with pytest.raises(ValueError, match="0 to 4, which is all that max_context_len"):
        ops.flash_decoding_attention(
            *(tokens[:2], tokens[2:4], *caches.got, lengths, caches.tables),
            *(BLOCK, 4, None, None, None, None, 1.0),
        )
    caches.assert_same()


def test_a_gradient_through_what_was_overwritten_is_refused():
    leaf, angles = torch.randn(3, 2, DIM, requires_grad=True), torch.randn(3, DIM // 2)
    query = leaf * 1
    ops.rotary_embedding(query, torch.randn(3, 2, DIM), angles.cos(), angles.sin(), True)
    with pytest.raises(RuntimeError, match="query was overwritten"):
        query.sum().backward()
