"""A call with no elements returns at once, however large its other sizes are."""

import faulthandler

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo

HUGE = 2**40


def floats(*shape):
    return torch.ones(shape, requires_grad=True)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def attention_calls():
    sizes = [  # B, Sq, Sk, H
        (HUGE, 0, 0, 1),
        (0, HUGE, HUGE, 1),
        (0, 3, HUGE, 2),
        (0, HUGE, 0, 2),
        (2, 0, 0, HUGE),
        (0, 2, 2, HUGE),
    ]
    for batch, queries, keys, heads in sizes:
        qkv = floats(batch, queries, heads, 8), floats(batch, keys, 1, 8), floats(batch, keys, 1, 4)
        out = (batch, queries, heads, 4)
        yield qkv, {}, [out]
        yield qkv, {"causal": True, "window": (3, 0), "dropout_p": 0.5}, [out]
        yield qkv, {"attn_mask": floats(1, 1), "return_lse": True}, [out, (batch, heads, queries)]
    empty = floats(HUGE, 0, 2, 8)
    yield (empty,) * 3, {"sinks": floats(2), "alibi_slopes": torch.ones(2)}, [empty.shape]
    yield (floats(0, 1, 1, HUGE),) * 3, {}, [(0, 1, 1, HUGE)]
    yield (*[floats(0, HUGE, 1, 8)] * 3, SeqLenInfo.from_lengths([])), {}, [(0, HUGE, 1, 8)]
    yield (*[floats(0, HUGE, 8)] * 3, SeqLenInfo.from_lengths([0, 0])), {}, [(0, HUGE, 8)]


def paged_calls():
    cache, lengths = torch.ones(2, 4, 1, 8), integers(1).expand(HUGE)
    for q, table, lens in [
        (torch.ones(HUGE, 0, 1, 8), integers(HUGE, 0), lengths),
        (torch.ones(0, HUGE, 1, 8), integers(0, HUGE), integers(0)),
    ]:
        yield (q, cache, cache, table, lens), {}, [q.shape]


def cache_write_calls():
    for shape in [(0, HUGE, 1, 8), (0, 1, HUGE, 8), (0, 1, 1, HUGE)]:
        new = torch.ones(0, *shape[2:])
        yield (new, new, torch.ones(shape), torch.ones(shape), integers(0)), {}, []


ROWS = [(HUGE, 0), (0, HUGE), (HUGE, 0, 8), (0, HUGE, 8), (2, HUGE, 2, 0, 3)]


def row_calls(inputs, outputs=1, weighted=False):
    for shape in ROWS:
        yield [floats(*shape) for _ in range(inputs)], {}, [shape] * outputs
        if weighted and shape[-1] != HUGE:
            tensors = [floats(*shape) for _ in range(inputs)]
            yield tensors, {"weight": floats(shape[-1])}, [shape] * outputs


def softmax_calls():
    for shape in [*ROWS, (0, HUGE // 4, 4), (0, 2**30, 2**30)]:
        for options in ({"causal": True}, {"mask": floats(1)}, {"mask": torch.tensor([True])}):
            yield [floats(*shape)], options, [shape]


def rotary_calls():
    for shape, table in [
        ((HUGE, 0, 2, 8), (0, 4)),
        ((HUGE, 3, 0, 8), (3, 4)),
        ((0, 3, HUGE, 8), (3, 2)),
        ((1, HUGE, 2, 0), (HUGE, 0)),
        ((2, 0, 1, HUGE), (0, HUGE // 2)),
    ]:
        yield (floats(*shape), floats(*table), floats(*table)), {}, [shape]


def loss_calls():
    for *rows, classes in [(HUGE, 0, 5), (0, HUGE, 5), (0, HUGE), (HUGE, 2, 0, 5)]:
        tensors = floats(*rows, classes), integers(*rows)
        yield tensors, {"reduction": "sum", "label_smoothing": 0.1}, [()]
        yield tensors, {"reduction": "none"}, [tuple(rows)]


def fused_loss_calls():
    for rows, weight in [((HUGE, 0), (5, 8)), ((0, HUGE), (5, 8)), ((0,), (HUGE, 0))]:
        tensors = floats(*rows, weight[1]), floats(*weight), integers(*rows)
        yield tensors, {"reduction": "sum"}, [()]
        yield tensors, {"reduction": "none"}, [rows]


def linear_calls():
    for x, weight in [
        ((HUGE, 0), (0, 0)),
        ((0, HUGE), (0, HUGE)),
        ((0, 0), (HUGE, 0)),
        ((HUGE, 0, 3), (4, 3)),
    ]:
        bias = None if weight[0] == HUGE else floats(weight[0])
        yield (floats(*x), floats(*weight), bias), {}, [(*x[:-1], weight[0])]


def dispatch_calls():
    for x, ids in [((HUGE, 0), (HUGE, 0)), ((0, HUGE), (0, 2)), ((0, 4), (0, HUGE))]:
        for capacity in (None, 2):
            yield (floats(*x), integers(*ids), 3, capacity), {}, [(0, x[1]), (4,), ids]


def combine_calls():
    for rows, slots in [
        ((HUGE, 0), (3, 2)),
        ((0, 0), (HUGE, 0)),
        ((0, HUGE), (0, 2)),
        ((3, 4), (0, HUGE)),
    ]:
        yield (floats(*rows), integers(*slots), floats(*slots)), {}, [(slots[0], rows[1])]


def sample_calls():
    yield [torch.ones(0, HUGE)], {}, [(0,)]
    yield (torch.ones(0, HUGE), torch.ones(0), integers(0, HUGE)), {"top_p": 0.5}, [(0,)]


CALLS = {
    "flash_attention": attention_calls,
    "paged_attention": paged_calls,
    "kv_cache_write": cache_write_calls,
    "layer_norm": lambda: row_calls(1, weighted=True),
    "rms_norm": lambda: row_calls(1, weighted=True),
    "add_rms_norm": lambda: row_calls(2, 2, weighted=True),
    "silu_and_mul": lambda: row_calls(2),
    "gelu_and_mul": lambda: row_calls(2),
    "scaled_masked_softmax": softmax_calls,
    "rotary_embedding": rotary_calls,
    "cross_entropy": loss_calls,
    "linear_cross_entropy": fused_loss_calls,
    "linear": linear_calls,
    "moe_dispatch": dispatch_calls,
    "moe_combine": combine_calls,
    "sample": sample_calls,
}
BACKENDS = [
    *((op, "cpu") for op in CALLS),
    *((op, "reference") for op in CALLS),
    ("flash_attention", "sdpa"),
    ("linear", "onednn"),
]


@pytest.fixture
def ends_a_spin():
    """Native code that spins hears no signal, so only ending the process can report it."""
    faulthandler.dump_traceback_later(900, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.usefixtures("ends_a_spin")
@pytest.mark.parametrize(("op", "backend"), BACKENDS)
def test_huge_sizes_beside_a_zero(op, backend):
    try:
        kernel = KernelLoader(strict=True).load(f"{op}_{backend}")
    except NoKernelError:
        if backend != "onednn":
            raise
        pytest.skip("no oneDNN for this CPU")
    for args, options, shapes in CALLS[op]():
        if op == "flash_attention":
            too_wide = backend == "cpu" and args[0].shape[-1] == HUGE
            if too_wide or (backend == "sdpa" and {"return_lse", "sinks"} & options.keys()):
                continue  # refused whatever the other sizes are
        with torch.no_grad():
            unrecorded = kernel(*args, **options)
        for result in (unrecorded, kernel(*args, **options)):
            outputs = result if isinstance(result, tuple) else () if result is None else (result,)
            assert [out.shape for out in outputs] == shapes
        leaves = [x for x in (*args, *options.values()) if getattr(x, "requires_grad", False)]
        if leaves:
            grads = torch.autograd.grad(outputs[0], leaves, torch.ones_like(outputs[0]))
            assert [grad.shape for grad in grads] == [leaf.shape for leaf in leaves]
            assert not any(grad.any() for grad in grads)
