"""Thread counts, forks, the floating-point mode, and memory."""

import multiprocessing
import sys

import pytest
import torch

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import Draw
from tests.dispatch.toys import run_python
from tests.extensions.ops.attention.cpu.random_calls import RandomCall
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, results

# Each is large enough for the kernel to use its threads.
CALLS = {
    "one_head": lambda draw: inputs(draw, 500, 500, 1, (1, 1), 32) | {"causal": True},
    "grouped_dropout": lambda draw: inputs(draw, 150, 260, dim=16) | {"dropout_p": 0.3},
    "shared_bias": lambda draw: (
        inputs(draw, 150, 200) | {"attn_mask": draw(200), "sinks": draw(4), "return_lse": True}
    ),
    "padded": lambda draw: (
        inputs(draw, 200, 200) | {"seq_len_info_q": SeqLenInfo.from_lengths([200, 77])}
    ),
    "decode": lambda draw: inputs(draw, 1, 5000, 1, (4, 1), 64),
    "decode_mask_by_head": lambda draw: (
        inputs(draw, 1, 500, 1, (8, 8), 64)
        | {"attn_mask": (torch.arange(500) >= draw.integers(0, 200, 8, 1, 1)).float().log()}
    ),
    "decode_dropout": lambda draw: inputs(draw, 2, 3000, 1, (2, 2), 64) | {"dropout_p": 0.3},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", CALLS)
def test_any_thread_count_gives_the_same_bits(attention, set_threads, call, dtype):
    arguments = CALLS[call](Draw(0, dtype))
    trainable = with_grad(arguments, [*"qkv", "attn_mask", "sinks"])  # takes another kernel

    def run(threads):
        set_threads(threads)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return results(attention, arguments) + results(attention, trainable)

    want = run(1)
    for threads in (2, 3, 7):
        assert_same(run(threads), want)


@pytest.mark.parametrize("seed", range(40))
def test_any_thread_count_gives_the_same_bits_on_random_calls(attention, set_threads, seed):
    arguments = with_grad(*RandomCall(seed).flash_attention())
    set_threads(1)
    want = results(attention, arguments)
    set_threads(5)
    assert_same(results(attention, arguments), want)


def test_paged_attention_gives_the_same_bits_for_any_thread_count(draw, set_threads):
    paged = KernelLoader().load("paged_attention_cpu")
    tensors = draw(1, 1, 4, 64), draw(300, 16, 1, 64), draw(300, 16, 1, 64)
    outputs = []
    for threads in (1, 2, 7):
        set_threads(threads)
        outputs.append(paged(*tensors, torch.arange(300)[None], torch.tensor([4790])))
    assert_same(outputs[1:], outputs[:1] * 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(attention, draw, set_threads):
    set_threads(2)
    arguments = CALLS["one_head"](draw)
    want = attention(**arguments).tolist()

    def child():
        loaded = KernelLoader().load("flash_attention_cpu")
        sys.exit(not attention(**arguments).tolist() == loaded(**arguments).tolist() == want)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("flushing", [False, True])
def test_the_floating_point_mode_is_left_as_it_was(attention, draw, set_threads, flushing):
    def denormals_left():  # long enough to be shared among the threads
        return (torch.full((1 << 17,), 2e-38) / 4).view(torch.int32) != 0

    set_threads(2)
    assert denormals_left().all()
    torch.set_flush_denormal(flushing)
    try:
        before = denormals_left()
        for call in ("one_head", "decode"):
            results(attention, with_grad(CALLS[call](draw), "qkv"))
        assert_same(denormals_left(), before)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.slow
def test_memory_is_linear_at_32768_tokens():
    code = """
        import torch
        from kernel_loader import KernelLoader

        def peak_mib():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024

        attention = KernelLoader().load("flash_attention_cpu")
        q, k, v, seed = (torch.randn(1, 32768, 1, 64).requires_grad_() for _ in range(4))
        small = q[:, :99].detach().requires_grad_()
        attention(small, small, small, dropout_p=0.1).backward(small)
        before = peak_mib()
        out = attention(q, k, v, causal=True, dropout_p=0.1, attn_mask=torch.arange(32768) > 9)
        print(peak_mib() - before - 8)
        torch.autograd.grad(out, (q, k, v), seed)
        print(peak_mib() - before - 4 * 8)
    """
    forward, backward = map(float, run_python(code).stdout.split())
    assert forward < 64 and backward < 128


def test_explain_says_when_torch_offers_no_threads(attention, draw, monkeypatch):
    q = draw(1, 4, 2, 8)
    assert "one thread" not in attention.explain(q, q, q)
    monkeypatch.setattr("kernel_loader.extensions.runtime.native.thread_pool", lambda: (0, 0))
    assert "runs on one thread" in attention.explain(q, q, q)
