"""The kernels of `sample`, compiled for real GPUs and never run."""

import pytest
import torch

from kernel_loader import KernelLoader
from tests.extensions.shared.triton.compiled import TARGETS, assert_fits

pytestmark = pytest.mark.slow


def choose(rows, tokens, length):
    sample, logits = KernelLoader(strict=True).load("sample_triton"), torch.empty(rows, tokens)
    history = torch.zeros(rows, length, dtype=torch.int64)
    sample(logits)
    options = dict(top_k=50, top_p=0.9, repetition_penalty=1.1)
    sample(logits, torch.zeros(rows, dtype=torch.float64), history, history[0], **options)


@pytest.mark.parametrize(
    "target", [pytest.param("sm90", marks=pytest.mark.oldest_triton), "sm80", "sm86", "gfx942"]
)
def test_no_kernel_spills_and_new_sizes_compile_nothing_new(target, compiled_for, monkeypatch):
    monkeypatch.setitem(TARGETS, "sm86", TARGETS["sm80"]._replace(triton=("cuda", 86, 32)))
    kernels = compiled_for(target)
    choose(1, 128_256, 512)
    distinct = {kernel.hash: kernel for kernel in kernels}
    for kernel in distinct.values():
        assert_fits(kernel, target)
        assert ("tt.assert" in kernel.asm["ttgir"]) == (kernel.name == "draw")
    choose(3, 151_937, 1)
    assert {kernel.hash for kernel in kernels} == distinct.keys()
