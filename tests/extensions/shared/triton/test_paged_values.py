"""The paged cache's Triton kernels, in Triton's interpreter. Needs TRITON_INTERPRET=1."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_loader.extensions.core.checking.accuracy import copies
from kernel_loader.extensions.ops.attention import cache_contract
from kernel_loader.extensions.ops.attention.cache_indices import (
    BAD_BLOCK,
    BAD_LENGTH,
    BAD_SLOT,
    SHORT_LENGTH,
)
from kernel_loader.extensions.ops.attention.samples import cache_write, paged
from kernel_loader.extensions.ops.attention.samples.cache_write import write_case
from kernel_loader.extensions.ops.attention.samples.paged import paged_case
from tests.extensions.ops.attention.gpus.gpu_cases import examples
from tests.extensions.ops.attention.gpus.pretend import load
from tests.extensions.ops.attention.test_freed_blocks import assert_ignores_freed_blocks
from tests.extensions.shared.triton.watching import Launches, Touched, poison_new_memory
from tests.support.conformance import assert_conforms
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted", "poisoned"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*jit.trace:DeprecationWarning"),
]
poisoned = pytest.fixture(poison_new_memory, name="poisoned")

PAGED, WRITE = "paged_attention_triton", "kv_cache_write_triton"
each_kernel = pytest.mark.parametrize("queries", [2, 18], ids=["decode", "prefill"])


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, `check_indices=False` then leaves the indices to the kernels."""
    monkeypatch.setattr(cache_contract, "_checked_on_a_cpu", lambda x: None)
    return {"check_indices": False}


def small(queries=2, dtype="float16", **options):
    return paged_case("small", (70, 20), queries, (2, 1), 16, 8, **options).arguments(dtype)


@pytest.mark.parametrize("case", paged.CASES, ids=str)
def test_every_sample_of_attention(case):
    dtype = ("bfloat16", "float16")[len(case.name) % 2]
    assert_conforms(PAGED, case.arguments(dtype), dtype)


@pytest.mark.parametrize("case", cache_write.CASES, ids=str)
def test_every_sample_of_writing(case):
    assert_conforms(WRITE, case.arguments("bfloat16"), "bfloat16")


@pytest.mark.oldest_triton
@each_kernel
def test_every_option_in_float32(queries):
    options = dict(
        scale=-0.3,
        window=(40, 0),
        softcap=2.0,
        alibi_slopes=torch.tensor([[0.1, 0.02], [0.0, 0.3]]),
        sinks=torch.tensor([0.5, -1.0]),
    )
    assert_conforms(PAGED, small(queries, "float32", **options), "float32")


@examples(10)
@given(st.data())
def test_random_calls_match_float64(data):
    queries = data.draw(st.sampled_from([1, 1, 3, 7, 20]))
    lengths = data.draw(st.lists(st.just(0) | st.integers(queries, 200), min_size=1, max_size=2))
    heads = data.draw(st.sampled_from([(1, 1), (4, 2), (3, 1), (7, 1)]))
    case = paged_case(
        *("random", lengths, queries, heads, data.draw(st.integers(1, 40))),
        block_size=data.draw(st.sampled_from([1, 3, 16, 100])),
        value_dim=data.draw(st.sampled_from([None, 8])),
        window=data.draw(st.none() | st.tuples(st.integers(0, 100), st.integers(-1, 3))),
        softcap=data.draw(st.sampled_from([None, 3.0])),
        sinks=data.draw(st.sampled_from([None, torch.linspace(-1, 2, heads[0])])),
    )
    dtype = data.draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    assert_conforms(PAGED, case.arguments(dtype), dtype)


@each_kernel
def test_blocks_that_have_left_the_window_may_hold_anything(queries):
    assert_ignores_freed_blocks(load(PAGED), queries)


def test_more_splits_than_are_merged_at_once(monkeypatch):
    from kernel_loader.extensions.shared.triton import launch

    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(processors=20))
    arguments = paged_case("long", (2500,), 1, (2, 1), 16, 16).arguments("float16")
    with Launches() as launches:
        assert_conforms(PAGED, arguments, "float16")
    assert launches.grids["decode"] == (40,)


def reversed_in_memory(x):
    order = tuple(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() > 2 else x.long()


@pytest.mark.parametrize("layout", [reversed_in_memory, with_gaps, heads_first])
def test_any_strides(layout):
    written = write_case("write", (17, 0, -1, 5), (3, 7, 2, 24)).arguments("float16")
    for name, arguments in ((PAGED, small(2)), (PAGED, small(18)), (WRITE, written)):
        assert_conforms(name, {key: layout(x) for key, x in arguments.items()}, "float16")


@each_kernel
def test_a_cache_past_32_bits(queries):
    """The storage is reserved, but only a few pages of it are touched."""
    q, k, v = torch.randn(3, 20, 1, 16, generator=torch.Generator().manual_seed(0)).half()
    far = torch.empty_strided((2, 3, 8, 1, 16), (128, 2**30 + 256, 16, 16, 1), dtype=torch.half)
    table, tokens = torch.tensor([[2, 0, 1]], dtype=torch.int32), torch.arange(20)
    load(WRITE)(k, v, *far, (table[0, tokens // 8] * 8 + tokens % 8).int())
    assert torch.equal(far[1, 2], v[:8])
    inputs = (table, torch.tensor([20], dtype=torch.int32))
    out = load(PAGED)(q[None, -queries:], *far, *inputs)
    assert torch.equal(out, load(PAGED)(q[None, -queries:], *far.contiguous(), *inputs))


@pytest.mark.oldest_triton
def test_the_last_token_for_a_slot_wins_in_any_order_of_programs(monkeypatch):
    from kernel_loader.extensions.ops.attention.triton import cache_launches

    monkeypatch.setattr(cache_launches, "_TOKENS_AT_ONCE", 4)
    arguments = write_case("repeats", (3, 1, 3, 3, 1, 0), (1, 4, 1, 8)).arguments("float32")
    with Touched() as touched:
        assert_conforms(WRITE, arguments, "float32")
    assert not touched.racing


def test_new_tokens_may_lie_in_the_cache():
    caches = torch.randn(2, 1, 4, 1, 8)
    expected = caches.flip(0).roll(1, 2)
    load(WRITE)(caches[1, 0], caches[0, 0], *caches, torch.tensor([1, 2, 3, 0]))
    assert torch.equal(caches, expected)


BAD_INDICES = [
    ("seq_lens", 1, -1, BAD_LENGTH),
    ("seq_lens", 0, 73, BAD_LENGTH),
    ("seq_lens", 1, 2**32 + 20, BAD_LENGTH),
    ("seq_lens", 1, 1, SHORT_LENGTH),
    ("block_table", (1, 2), -1, BAD_BLOCK),
    ("block_table", (0, 8), 18, BAD_BLOCK),
    ("block_table", (0, 0), 2**32, BAD_BLOCK),
]


@each_kernel
@pytest.mark.parametrize(("name", "where", "value", "message"), BAD_INDICES)
def test_a_bad_index_of_attention(unchecked, queries, name, where, value, message):
    arguments = small(queries)
    arguments[name] = arguments[name].long()
    arguments[name][where] = value
    with pytest.raises(ValueError, match=message):
        load(PAGED)(**arguments)
    with Touched() as touched:
        load(PAGED)(**arguments, **unchecked)
    assert touched.failed_assertions == {message} and not touched.outside


@pytest.mark.parametrize("slot", [-2, 8, 2**32 + 1])
def test_a_bad_slot(unchecked, slot):
    arguments = write_case("bad", (2, slot), (2, 4, 1, 8)).arguments("float32")
    expected = copies(arguments)
    with pytest.raises(ValueError, match=BAD_SLOT):
        load(WRITE)(**arguments)
    torch.testing.assert_close(arguments, expected, rtol=0, atol=0)
    with Touched() as touched:
        load(WRITE)(**arguments, **unchecked)
    assert touched.failed_assertions == {BAD_SLOT} and not touched.outside
    cache_write.textbook(**expected | {"slots": torch.tensor([2, -1])})
    torch.testing.assert_close(arguments, expected, rtol=0, atol=0)


@each_kernel
def test_recorded_launches_replay_with_new_indices(unchecked, queries):
    """As a CUDA graph does: the same grids, numbers and addresses."""
    arguments = small(queries, unused=0.0, window=(30, 0))
    k, v = torch.randn(2, 2, 1, 16).half()
    new = {"k": k, "v": v, "slots": torch.tensor([-1, -1])}
    new |= {name: arguments[name] for name in ("k_cache", "v_cache")}
    with Launches() as launches:
        load(WRITE)(**new, **unchecked)
        out = load(PAGED)(**arguments, **unchecked)
    arguments["seq_lens"].copy_(torch.tensor([19, 71]))
    arguments["block_table"].copy_(arguments["block_table"].flip(0))
    new["slots"].copy_(arguments["block_table"][[0, 1], [2, 8]] * 8 + torch.tensor([2, 6]))
    launches.replay()
    assert torch.equal(arguments["v_cache"].flatten(0, 1)[new["slots"]], v)
    assert torch.equal(out, load(PAGED)(**arguments))


def test_unchecked_calls_run_no_operator_and_read_nothing(unchecked):
    from kernel_loader.extensions.ops.attention.triton import cache_launches

    written = write_case("write", (17, 0), (3, 7, 2, 24)).arguments("float16")
    for name, arguments in ((PAGED, small(2)), (PAGED, small(18)), (WRITE, written)):
        launches = getattr(cache_launches, name.removesuffix("_triton"))
        if name == PAGED:
            arguments |= dict(slopes=None, sinks=None, left=-1, scale=None, softcap=0.0)
            arguments["out"] = torch.empty_like(arguments["q"])
        with Launches(run=False) as launched, Operators() as operators:
            launches.forward(**arguments, **unchecked)
        assert launched.grids and not operators.names and not operators.host_reads


def test_a_compiled_step_gives_the_same():
    write, attend, results = load(WRITE), load(PAGED), []

    def step(q, k_cache, v_cache, block_table, seq_lens):
        new = q[:, 0, :1]
        write(new, new * 2, k_cache, v_cache, block_table[:, 0] * 8)
        return attend(q, k_cache, v_cache, block_table, seq_lens)

    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        results.append(function(**small()))
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["q", "v_cache", "block_table", "seq_lens"])
def test_a_traced_program_refuses_tensors_that_do_not_fit(name):
    arguments = small()
    traced = torch.jit.trace(lambda *x: load(PAGED)(*x), (*arguments.values(),), check_trace=False)
    arguments[name] = arguments[name][:1]
    with pytest.raises((ValueError, RuntimeError), match=r"must have a row|do not agree"):
        traced(*arguments.values())
