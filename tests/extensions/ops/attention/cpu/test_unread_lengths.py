"""Sequences whose lengths stay on their device, and tokens past their last total."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from kernel_loader.extensions.ops.attention.unpad import attend_dense_or_packed
from tests.extensions.ops.attention.cpu.tools import results
from tests.support.accelerator import Graph, as_accelerator, waits
from tests.support.operators import Operators

CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False}


def totals(lengths, device="cpu"):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)


def unread(lengths, longest=None):
    return SeqLenInfo._unread(totals(lengths), longest or max(lengths))


def careless_kernel(q, k, v, packing, **options):
    """As a vendor's: NaN stands for the rows that it would leave unwritten."""
    ends = [int(side.starts[-1]) for side in packing]
    q, k, v = q.clone(), k.clone(), v.clone()
    for x, end in zip((q, k, v), (ends[0], ends[1], ends[1]), strict=True):
        rows = torch.arange(end, len(x))
        x.register_hook(lambda grad, rows=rows: grad.index_fill(0, rows, torch.nan))
    infos = [SeqLenInfo(cu_seqlens=side.starts) for side in packing]
    out, lse = textbook(q[: ends[0]], k[: ends[1]], v[: ends[1]], *infos, **options)
    spare = len(q) - ends[0]
    return F.pad(out, (0, 0, 0, 0, 0, spare), value=torch.nan), F.pad(lse, (0, spare), value=9.0)


def backend(name):
    if name == "vendor":
        return lambda **given: attend_dense_or_packed(careless_kernel, **given)
    return KernelLoader(strict=True).load(f"flash_attention_{name}")


@pytest.mark.parametrize("name", ["cpu", "reference", "vendor"])
@pytest.mark.parametrize("seed", range(8))
def test_spare_tokens_give_zeros(name, seed, draw):
    pick = random.Random(seed)
    lengths = [[pick.choice([0, 1, 5, 19]), pick.randint(1, 9), pick.randint(0, 3)] for _ in "qk"]
    (queries, keys), (spare_q, spare_k) = map(sum, lengths), pick.choices([0, 1, 70], k=2)
    options = {"causal": seed % 2 == 0, "sinks": draw(4) if seed % 3 else None, "return_lse": True}
    tensors = {"q": draw(queries + spare_q, 4, 8)}
    tensors |= {name: draw(keys + spare_k, 2, 8) for name in "kv"}
    tensors["q"][queries:] = tensors["k"][keys:] = tensors["v"][keys:] = torch.nan

    def truth(q, k, v):
        infos = map(SeqLenInfo.from_lengths, lengths)
        out, lse = textbook(
            *(x.double() for x in (q[:queries], k[:keys], v[:keys])), *infos, **options
        )
        out, lse = F.pad(out, (0, 0, 0, 0, 0, spare_q)), F.pad(lse, (0, spare_q), value=-torch.inf)
        return out.float(), lse.float()

    infos = {"seq_len_info_q": unread(lengths[0], 20), "seq_len_info_kv": unread(lengths[1])}
    tensors = with_grad(tensors, "qkv")
    assert_close(
        results(backend(name), tensors | infos | options), results(truth, tensors), **CLOSE
    )


@pytest.mark.parametrize("name", ["cpu", "reference", "vendor"])
def test_a_padded_batch_may_be_unread(name, draw):
    tensors = with_grad({name: draw(3, 7, 2, 8) for name in "qkv"}, "qkv")
    options = {"causal": True, "return_lse": True}
    got, want = (
        results(function, tensors | options | {"seq_len_info_q": info, "seq_len_info_kv": info})
        for function, info in (
            (backend(name), unread([3, 0, 7])),
            (textbook, SeqLenInfo.from_lengths([3, 0, 7])),
        )
    )
    assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("name", ["cpu", "reference", "vendor"])
@pytest.mark.parametrize("bad", [[1, 4, 9], [0, 5, 4], [0, 4, 10], [0, -1, 3], [0, 4, 2**32 + 5]])
def test_bad_totals_are_refused(name, bad, draw):
    x, info = draw(9, 2, 8), SeqLenInfo._unread(torch.tensor(bad), 9)
    with pytest.raises(ValueError, match="seq_len_info_q"):
        backend(name)(q=x, k=x, v=x, seq_len_info_q=info, seq_len_info_kv=info)


@pytest.mark.parametrize("given", [1, 2])
def test_a_repeated_call_takes_the_new_totals(given, draw):
    x, kernel = draw(9, 2, 8), backend("cpu")
    for lengths in ([4, 5], [4, 5], [2, 7], [7, 2]):
        want = textbook(x, x, x, SeqLenInfo.from_lengths(lengths))
        assert_close(kernel(x, x, x, *[unread(lengths, 7)] * given), want, **CLOSE)


@pytest.mark.parametrize("name", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(name, dynamic, draw):
    def attend(x, ends, longest):
        return kernel(x, x, x, SeqLenInfo._unread(ends, longest), causal=True)

    kernel, x = backend(name), draw(9, 2, 8)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager", fullgraph=True, dynamic=dynamic)
    for lengths in ([4, 5], [2, 3]):
        assert_close(compiled(x, totals(lengths), 5), attend(x, totals(lengths), 5), **CLOSE)


@pytest.mark.parametrize("name", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize("shape", [(9, 2, 8), (2, 7, 2, 8)], ids=["packed", "padded"])
def test_a_graph_replays_with_new_totals(name, shape, draw):
    kernel, x, ends = backend(name), draw(*shape), totals([4, 5])
    with as_accelerator():
        graph = Graph(lambda: kernel(x, x, x, SeqLenInfo(cu_seqlens=ends, max_seqlen=20)))
    ends.copy_(totals([7, 2]))
    assert_close(graph.replay(), textbook(x, x, x, SeqLenInfo.from_lengths([7, 2])), **CLOSE)


def test_a_graph_cannot_keep_a_padding_mask():
    mask = torch.ones(2, 3)
    with as_accelerator(), pytest.raises(RuntimeError, match="a device graph cannot capture"):
        Graph(lambda: SeqLenInfo.materialize(mask))


@pytest.mark.parametrize("name", ["sdpa", "reference"])
@pytest.mark.parametrize("given", ["packed", "padded", "keys alone"])
def test_a_repeated_call_on_a_device_neither_reads_nor_copies(name, given):
    info = SeqLenInfo.materialize(torch.tensor([[1, 1, 0], [0, 1, 1]]))
    x = torch.empty((4, 2, 8) if given == "packed" else (2, 3, 2, 8), device="meta")
    infos = (None, info) if given == "keys alone" else (info, info)
    backend(name)(x, x, x, *infos, causal=True)
    vars(info)["cu_seqlens"] = vars(info)["cu_seqlens"].as_subclass(NotToBeCopied)
    with waits() as waited:
        backend(name)(x, x, x, *infos, causal=True)
    assert not waited


class NotToBeCopied(torch.Tensor):
    def to(self, *args, **kwargs):
        raise AssertionError("a copy from the host waits for the device")


def test_lengths_are_read_only_on_demand():
    ends = totals([4, 0, 5])
    with Operators() as seen:
        info = SeqLenInfo._unread(ends, 6)
        repr(info)
    assert not seen.names and info.cu_seqlens is ends and info.indices is None
    assert (info.seqlens, info.max_seqlen) == ([4, 0, 5], 6)
    assert pickle.loads(pickle.dumps(info)).seqlens == copy.deepcopy(info).seqlens == [4, 0, 5]


def test_a_device_gets_one_copy():
    info, meta = SeqLenInfo.materialize(torch.tensor([[1, 0, 1]])), torch.device("meta")
    saved = pickle.dumps(info)
    with torch.inference_mode():
        first = info._on(meta)
    assert all(x.is_meta and not x.is_inference() for x in first)
    assert all(a is b for a, b in zip(first, info._on(meta), strict=True))
    assert vars(pickle.loads(pickle.dumps(info))).keys() == vars(pickle.loads(saved)).keys()
