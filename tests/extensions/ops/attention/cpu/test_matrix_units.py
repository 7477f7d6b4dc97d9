"""On a CPU with AMX, torch serves long bfloat16 prefill if our `amx` build cannot."""

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.ops.attention.cpu import FlashAttentionCpu
from kernel_loader.op_builder import jit
from tests.support.machines import pretend_cpu


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setitem(vars(this_machine()), "has_matrix_units", True)
    monkeypatch.setattr(FlashAttentionCpu, "_would_load", lambda self, isa: False)
    return KernelLoader(strict=True).load("flash_attention")


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "options", "backend"),
    [
        (torch.bfloat16, 512, 512, {"causal": True}, "sdpa"),
        (torch.bfloat16, 512, 512, {"dropout_p": 0.1}, "cpu"),
        (torch.bfloat16, 512, 512, {"window": (64, 0)}, "cpu"),
        (torch.bfloat16, 64, 64, {}, "cpu"),
        (torch.bfloat16, 1, 512, {}, "cpu"),
        (torch.float32, 512, 512, {}, "cpu"),
    ],
)
def test_who_serves(kernel, dtype, queries, keys, options, backend):
    q, k = (torch.zeros(1, length, 2, 8, dtype=dtype) for length in (queries, keys))
    assert kernel.select(q, k, k, **options) == f"flash_attention_{backend}"
    assert KernelLoader().load("flash_attention_cpu").select(q, k, k, **options).endswith("_cpu")


@pytest.mark.parametrize(
    ("length", "head_size", "backend"), [(128, 64, "cpu"), (197, 32, "cpu"), (197, 64, "sdpa")]
)
def test_short_rows_go_to_torch_only_with_large_blocks(kernel, length, head_size, backend):
    q = torch.zeros(1, length, 2, head_size, dtype=torch.bfloat16)
    assert kernel.select(q, q, q) == f"flash_attention_{backend}"


@pytest.mark.parametrize("backward", [False, True])
def test_our_amx_build_takes_all_but_training(kernel, backward, monkeypatch):
    monkeypatch.setattr(FlashAttentionCpu, "_would_load", lambda self, isa: isa == "amx")
    q = torch.zeros(1, 512, 2, 8, dtype=torch.bfloat16, requires_grad=backward)
    assert kernel.select(q, q, q) == f"flash_attention_{'sdpa' if backward else 'cpu'}"


@pytest.mark.parametrize("refusal", [None, "too old"])
def test_the_ranking_knows_of_a_compiler_without_amx(refusal, monkeypatch):
    pretend_cpu(monkeypatch, "GenuineIntel", ("generic", "avx512_bf16"), ["amx"])
    monkeypatch.setattr(jit.Request, "stored", lambda self: ())
    monkeypatch.setattr(jit.Request, "isa_refusal", lambda self: refusal)
    assert FlashAttentionCpu()._would_load("amx") == (not refusal)


def test_compiled_decoding_stays_ours(kernel):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    q, k = (torch.zeros(1, length, 2, 8, dtype=torch.bfloat16) for length in (1, 512))
    torch.compile(lambda q, k: kernel(q, k, k), backend=backend, fullgraph=True, dynamic=True)(q, k)
    assert "kernel_loader.flash_attention" in graphs[0]
