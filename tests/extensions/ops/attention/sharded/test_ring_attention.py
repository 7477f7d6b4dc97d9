"""`flash_attention` on DTensors that are sharded by sequence, on gloo over loopback.

A function whose name does not start with `test_` runs on every rank.
"""

import contextlib
import functools
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo, record_calls
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.support import outside_attention
from tests.support.dropins import OURS, assert_near
from tests.support.process_group import Ranks

REFERENCE = "flash_attention_reference"
SEQUENCE = (Shard(1),)
SLOW = pytest.mark.slow


def ranks_fixture(count):
    @pytest.fixture(scope="module")
    def fixture():
        with contextlib.closing(Ranks(count)) as ranks:
            yield ranks

    return fixture


two, three, six = map(ranks_fixture, (2, 3, 6))


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


@functools.cache
def load(name=OURS):
    return KernelLoader(strict=True).load(name)


def split(tensor, placements=SEQUENCE, mesh=None):
    """Every rank has drawn the same tensor."""
    mesh = mesh or mesh_of()
    whole = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(placements=placements)


def draw(queries=12, keys=None, batch=1, heads=2, kv_heads=2, dim=8, value_dim=8, dtype="float32"):
    keys = queries if keys is None else keys
    sizes = {
        "q": (queries, heads, dim),
        "k": (keys, kv_heads, dim),
        "v": (keys, kv_heads, value_dim),
    }
    return {n: torch.randn(batch, *size).to(getattr(torch, dtype)) for n, size in sizes.items()}


def check(arguments, name=OURS, placements=SEQUENCE, mesh=None, through=None, grad=None):
    """The result and the gradients meet the accuracy rule, and only `name` computed them."""

    def sharded(q, k, v, **options):
        shared = [Replicate() if p == Shard(2) and k.shape[2] == 1 else p for p in placements]
        inputs = split(q, placements, mesh), split(k, shared, mesh), split(v, shared, mesh)
        result = (through or load(name))(*inputs, **options)
        assert tree_leaves(result)[0].placements == placements
        return tree_map(DTensor.full_tensor, result)

    dtype = str(arguments["q"].dtype).removeprefix("torch.")
    arguments = with_grad(arguments, ("q", "k", "v", "sinks") if grad is None else grad)
    with record_calls() as calls:
        found = mismatches(sharded, textbook, arguments, dtype)
    assert not found, (found, tree_map(lambda x: getattr(x, "shape", x), arguments))
    served = [None] * dist.get_world_size()
    dist.all_gather_object(served, set(calls.counts))
    assert set().union(*served) <= {name}
    return set().union(*served)


def one_batch_at_a_time():
    """NCCL's worst case: a batch ends, on both sides, before the next one starts."""
    start = dist.batch_isend_irecv

    def blocking(operations):
        assert all(op.tensor.is_contiguous() and op.tensor.numel() for op in operations)
        assert not any(op.tag for op in operations)
        for request in start(operations):
            request.wait()
        return []

    return mock.patch.object(dist, "batch_isend_irecv", blocking)


def sweep(seed, examples, lengths, name=OURS, shape=(), placements=SEQUENCE):
    pick, mesh, served = random.Random(seed), mesh_of(*shape), set()
    head_parts = math.prod(n for n, p in zip(mesh.shape, placements, strict=True) if p == Shard(2))
    for example in range(examples):
        queries, kv_heads = pick.choice(lengths), pick.choice([1, head_parts, 2 * head_parts])
        heads = max(kv_heads, head_parts) * pick.choice([1, 1, 3])
        keys = pick.choice([queries, pick.choice(lengths)])
        arguments = draw(
            *(queries, keys, pick.choice([1, 1, 2, 3]), heads, kv_heads),
            *(pick.choice([8, 20]), pick.choice([8, 20])),
            dtype=pick.choice(["float32", "float32", "bfloat16", "float16"]),
        )
        options = {
            "causal": True,
            "return_lse": True,
            "window": tuple(pick.choice([-1, 0, 3, keys // 3, keys // 2]) for _ in range(2)),
            "softcap": 2.0,
            "scale": pick.choice([0.1, -0.3, 0.0]),
            "sinks": torch.randn(heads),
        }
        arguments |= {key: value for key, value in options.items() if pick.random() < 0.45}
        grad = pick.choice([None, None, None, (), ("q",), ("k", "sinks"), ("v",)])
        with one_batch_at_a_time() if example % 2 else contextlib.nullcontext():
            served |= check(arguments, name, placements, mesh, grad=grad)
    assert served == {name}


SHORT = (0, 1, 2, 4, 7, 12, 25, 37, 64)
LONG = (5, 300, 700, 1000, 1801)  # pieces on both sides of where backward stops recomputing


def test_random_calls_on_three_ranks(three):
    three.run(sweep, 0, 12, SHORT)


def test_a_backend_with_only_the_public_call(three):
    three.run(sweep, 1, 6, SHORT, REFERENCE)


def self_checked():
    def attend(q, k, v, **options):
        return textbook(q, k, v, **options)

    features = ("causal", "window", "return_lse", "backward")
    name = outside_attention.register("checked", attend, priority=-1, features=features)
    assert check(draw(30) | {"causal": True, "window": (14, 0)}, name) == {name}


@SLOW
def test_an_outside_backend_passes_its_first_use_check_amid_the_blocks(three):
    three.run(self_checked)


@SLOW
@pytest.mark.parametrize("ranks", ["two", "three"])
def test_more_random_calls(request, ranks):
    request.getfixturevalue(ranks).run(sweep, 2, 60, SHORT)
    request.getfixturevalue(ranks).run(sweep, 3, 8, LONG)


@SLOW
@pytest.mark.parametrize(
    ("shape", "placements"),
    [
        ((6,), SEQUENCE),
        ((3, 2), (Shard(1), Shard(2))),
        ((2, 3), (Shard(2), Shard(1))),
        ((2, 3), (Shard(0), Shard(1))),
        ((2, 3), (Shard(1), Replicate())),
        ((1, 3, 2), (Shard(1), Shard(0), Shard(2))),
    ],
    ids=str,
)
def test_meshes_of_six_ranks(six, shape, placements):
    six.run(sweep, 4, 8, SHORT, OURS, shape, placements)


def backward_calls(keys, dtype):
    arguments = draw(40, keys, heads=4, dtype=dtype) | {"sinks": torch.randn(4), "softcap": 3.0}
    check(arguments | {"return_lse": True})
    out = load()(*(split(arguments[name].requires_grad_()) for name in "qkv"))
    with record_calls() as calls:
        out.to_local().sum().backward()
    return calls.counts[OURS]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_our_kernel_repeats_its_forward_only_for_few_keys(three, dtype):
    assert three.run(backward_calls, 9 * 97, dtype) == [0, 0, 0]
    assert three.run(backward_calls, 9 * 96, dtype) == [9, 9, 9]


def extremes():
    def with_graph(q, k, v, **options):
        return load()(q.requires_grad_(), k, v, **options)

    for keys in (30, 1800):
        arguments = draw(30, keys) | {"causal": True, "return_lse": True}
        check(arguments | {"scale": 30.0})
        check(arguments | {"scale": 30.0}, grad=())
        arguments["k"][0, keys - 9, 1] = torch.nan
        check(arguments, grad=())
        check(arguments, through=with_graph, grad=())
        hidden = draw(30, keys)
        hidden["q"].abs_()
        hidden["k"][:, :-10] = -torch.inf  # so whole blocks, and whole rows, have no weight
        check(hidden | {"causal": True, "return_lse": True}, grad=("v",))
    check(draw(batch=0))


@SLOW
def test_large_scores_nan_and_infinity(three):
    three.run(extremes)


def float64():
    check(draw(25, dtype="float64") | {"causal": True, "softcap": 2.0}, REFERENCE)


def test_float64_is_not_rounded_to_the_float32_of_the_lse(three):
    three.run(float64)


def unsplit():
    arguments = draw() | {"attn_mask": torch.rand(12, 12) < 0.7}
    with mock.patch.object(dist, "batch_isend_irecv", None):
        assert check(arguments, OURS, (Shard(1), Replicate()), mesh_of(1, 3)) == {OURS}
    assert check(draw(), OURS, SEQUENCE * 2, mesh_of(1, 3)) == {OURS}


def test_one_rank_along_the_sequence_is_no_ring(three):
    three.run(unsplit)


def selected():
    kernel, plain = KernelLoader(prefer=["*_sdpa", OURS]).load("flash_attention"), draw().values()
    with record_calls() as calls:
        kernel(*map(split, plain))
    return kernel.select(*plain), kernel.select(*map(split, plain)), *calls.counts


def test_select_names_the_backend_that_serves_the_blocks(three):
    assert three.run(selected) == [("flash_attention_sdpa", OURS, OURS)] * 3


def replicated_keys():
    def attend(q, k, v, **options):
        return load()(q, k.redistribute(placements=[Replicate()]), v.full_tensor(), **options)

    check(draw(11, 17) | {"causal": True}, through=attend)


def test_keys_may_be_replicated_or_plain(three):
    three.run(replicated_keys)


def gradients(attend, **options):
    inputs = [split(x).requires_grad_() for x in draw(25).values()]
    out = attend(*(x * 2 for x in inputs), **options)
    loss = out.to_local().float().square().sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    for one, other in zip(first, torch.autograd.grad(loss, inputs), strict=True):
        assert torch.equal(one.to_local(), other.to_local())
    torch.manual_seed(0)
    return [x.to_local() for x in (out, *first)]


def torch_features():
    def assert_same(got, want):
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    def autocast(*inputs, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return load()(*inputs, **options)

    def checkpointed(function):
        return functools.partial(checkpoint, function, use_reentrant=False)

    plain = gradients(load(), causal=True)
    half = gradients(lambda *inputs: load()(*(x.bfloat16() for x in inputs), causal=True))
    assert_same(gradients(checkpointed(load()), causal=True), plain)
    assert_same(gradients(autocast, causal=True), half)
    assert_same(gradients(checkpointed(autocast), causal=True), half)
    with torch.autocast("cpu", torch.bfloat16):  # around backward, but not around forward
        assert_same(gradients(torch.autocast("cpu", enabled=False)(load()), causal=True), plain)
    with torch.inference_mode():
        out = load()(*(split(x * 2) for x in draw(25).values()), causal=True)
    assert_near(out.to_local(), plain[0])


@SLOW
def test_autocast_checkpointing_and_inference_mode(three):
    three.run(torch_features)


def compiled():
    kernel = load()

    @torch.compile(backend="aot_eager")
    def attend(q, k, v, **options):
        return kernel(q * 2, k, v * 2, scale=0.125, **options) / 2

    def eager(q, k, v, **options):
        return kernel(q, k, v, scale=0.25, **options)

    results = []
    for function in (attend, eager):
        torch.manual_seed(0)
        inputs = [split(x).requires_grad_() for x in draw(24).values()]
        out = function(*inputs, causal=True)
        found = torch.autograd.grad(out.to_local().square().sum(), inputs)
        results.append([x.to_local() for x in (out, *found)])
    torch.testing.assert_close(*results)


@SLOW
def test_a_compiled_function_runs_it_between_graphs(three):
    three.run(compiled)


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made inside the block took at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensors, is_new in (((args, kwargs), False), (result, True)):
            for x in tree_leaves(tensors):
                if type(x) is torch.Tensor:
                    storage = x.untyped_storage()
                    self._sizes.setdefault(StorageWeakRef(storage), is_new * storage.nbytes())
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def peaks():
    """As shares of the whole K and V, with this rank's shards. The queries take next to nothing."""
    ranks, arguments = dist.get_world_size(), draw(3600, batch=2, dim=32, value_dim=32)
    whole = arguments["k"].nbytes + arguments["v"].nbytes
    arguments["q"] = arguments["q"][:, :24]
    inputs = [split(x).requires_grad_() for x in arguments.values()]
    with LiveBytes() as forward:
        out = load()(*inputs).to_local()
    with LiveBytes() as backward:
        torch.autograd.grad(out.sum(), inputs)
    return 1 / ranks + forward.peak / whole, 1 / ranks + backward.peak / whole


@pytest.mark.parametrize(
    "ranks", [pytest.param("two", marks=SLOW), "three", pytest.param("six", marks=SLOW)]
)
def test_no_rank_holds_all_keys_and_values_or_their_gradients(request, ranks):
    """Forward has a piece in use, one coming and one going. Backward adds four of gradients."""
    found = request.getfixturevalue(ranks).run(peaks)
    shard, piece = 1 / len(found), 1 / {2: 8, 3: 9, 6: 12}[len(found)]
    for forward, backward in found:
        assert shard + piece < forward < shard + 3.1 * piece < 1
        assert 2 * shard < backward < 2 * shard + 7.1 * piece < 2


def events():
    log, start = [], dist.batch_isend_irecv

    def starting(operations):
        log.append("start")
        requests = start(operations)
        return [*requests, mock.Mock(wait=lambda: log.append("wait"))]

    def attend(q, k, v, return_lse):
        log.append("attend")
        return textbook(q, k, v, return_lse=True)

    kernel = outside("logging", attend)
    with mock.patch.object(dist, "batch_isend_irecv", starting):
        kernel(*map(split, draw(36).values()))
    return log


def test_the_next_keys_travel_while_a_block_is_computed(three):
    travelling = ["start", "attend", "wait"] * 6
    assert three.run(events) == [["attend"] * 2 + travelling + ["attend"]] * 3


def outside(backend, function, features=("return_lse", "backward")):
    name = outside_attention.register(backend, function, priority=-1, features=features)
    with mock.patch.dict("os.environ", KERNEL_LOADER_SELF_CHECK="0"):
        return KernelLoader().load(name)


def bad_calls():
    q, k, v = map(split, draw().values())
    rank, mesh = dist.get_rank(), mesh_of()
    for name, value in {
        "attn_mask": torch.ones(12, 12, dtype=torch.bool),
        "dropout_p": 0.1,
        "alibi_slopes": torch.ones(2),
        "seq_len_info_q": SeqLenInfo([9]),
    }.items():
        with pytest.raises(ValueError, match=f"{name}.* cannot be used when q is sharded by seq"):
            load()(q, k, v, **{name: value})
    for placement in (Shard(0), Shard(3), Partial()):
        other = DTensor.from_local(
            k.to_local(), mesh, [placement], shape=k.shape, stride=k.stride()
        )
        with pytest.raises(ValueError, match="k has placements"):
            load()(q, other, v)
    with pytest.raises(ValueError, match="k has placements"):
        load()(split(draw()["q"], [Replicate()]), k, v)
    with pytest.raises(ValueError, match="cannot send meta tensors"):
        load()(*(x.to("meta") for x in (q, k, v)))
    with pytest.raises(ValueError, match="rising order"):
        load()(*[DTensor.from_local(q.to_local(), DeviceMesh("cpu", [0, 2, 1]), SEQUENCE)] * 3)

    uneven = torch.ones(1, (4, 5, 3)[rank], 2, 8)
    with pytest.raises(ValueError, match="from_local needs the whole shape"):
        load()(*[DTensor.from_local(uneven, mesh, SEQUENCE)] * 3)
    with pytest.raises(ValueError, match=r"shard of v has shape \(1, [53], 2, 8\)"):
        load()(q, k, DTensor.from_local(uneven, mesh, SEQUENCE, shape=v.shape, stride=v.stride()))
    with pytest.raises(ValueError, match=r"same call.* rank 2 has .*causal=True"):
        load()(q, k, v, causal=rank == 2)
    with pytest.raises(ValueError, match=r"same call.*requires_grad"):
        load()(q.detach().requires_grad_(rank == 1), k, v)
    with pytest.raises(ValueError, match="window is"):
        load()(q, k, v, window=(-2 if rank == 1 else 2, 0))
    with pytest.raises(TypeError, match="k has dtype"):
        load()(v=v, k=k.half() if rank else k, q=q)
    out = load()(q.requires_grad_(), k, v).to_local()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), q, create_graph=rank == 1)
    assert check(draw()) == {OURS}


def test_a_bad_call_is_an_error_on_every_rank(three):
    three.run(bad_calls)


def failing_backends(shape=(), placements=SEQUENCE):
    mesh, last = mesh_of(*shape), dist.get_world_size() - 1
    is_last = dist.get_rank() == last
    inputs = [split(x, placements, mesh).requires_grad_() for x in draw(36).values()]
    attend = functools.partial(textbook, return_lse=True)

    with pytest.raises(NoKernelError, match="return_lse"):
        load("flash_attention_sdpa")(*inputs)
    for lacks, has in (("return_lse", "backward"), ("backward", "return_lse")):
        kernel = outside(f"no_{lacks}", attend, (has,)) if is_last else load()
        with pytest.raises(NoKernelError, match=f"does not support {lacks}"):
            kernel(*inputs)

    calls_left = [0]

    def runs_out(q, k, v, return_lse):
        calls_left[0] -= is_last
        if calls_left[0] < 0:
            raise MemoryError("no room")
        return attend(q, k, v)

    kernel = outside("runs_out", runs_out)
    kind, words = (MemoryError, "no room") if is_last else (RuntimeError, f"rank {last}: no room")
    calls_left[0] = 2
    with pytest.raises(kind, match=words):
        kernel(*inputs)
    calls_left[0] = 1000
    out = kernel(*inputs)
    calls_left[0] = 2
    with pytest.raises(kind, match=words):
        out.to_local().sum().backward()
    assert check(draw(), OURS, placements, mesh) == {OURS}


def test_a_backend_that_refuses_or_fails_on_one_rank_is_an_error_on_all(three):
    three.run(failing_backends)


def split_twice():
    with pytest.raises(ValueError, match="only one dimension of the mesh"):
        load()(*(split(x, SEQUENCE * 2, mesh_of(3, 2)) for x in draw().values()))


@SLOW
def test_an_error_reaches_the_whole_mesh(six):
    six.run(failing_backends, (3, 2), (Shard(1), Shard(2)))
    six.run(split_twice)
