"""The kernels of `moe_dispatch` and `moe_combine`, compiled for real GPUs and never run."""

import pytest
import torch

from kernel_loader import KernelLoader
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assembly,
    assert_fits,
    has_wide_loads,
    has_wide_stores,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_look_at_unwritten_indices(monkeypatch):
    monkeypatch.setattr(
        "kernel_loader.extensions.ops.experts.triton.check_range", lambda *_, **__: None
    )


def train(x, choices, experts=64, index=torch.int64, weights_learn=True):
    dispatch, combine = (
        KernelLoader(strict=True).load(f"moe_{op}_triton") for op in ("dispatch", "combine")
    )
    ids = torch.zeros(len(x), choices, dtype=index)
    rows, _, positions = dispatch(x.requires_grad_(), ids, experts)
    out = combine(rows, positions.to(index), torch.ones(ids.shape, requires_grad=weights_learn))
    torch.autograd.grad(out, x, x.detach())


@pytest.mark.parametrize("target", TARGETS)
def test_a_typical_layer(target, compiled_for):
    kernels = compiled_for(target)
    train(torch.empty(32, 2048, dtype=torch.bfloat16), 8)
    assert len(kernels) == 6
    for kernel in kernels:
        assert_fits(kernel, target)
        assert "atom" not in kernel.asm["ttgir"]
        assert "groups" in kernel.name or (has_wide_loads(kernel) and has_wide_stores(kernel))
    asserting = {kernel.name for kernel in kernels if "tt.assert" in kernel.asm["ttgir"]}
    assert asserting >= {"count_groups", "sum_of_rows"}


@pytest.mark.oldest_triton
def test_new_sizes_compile_nothing_new(compiled_for):
    kernels = compiled_for("sm90")
    for tokens, experts in [(32, 64), (1, 1), (17, 5)]:
        train(torch.empty(tokens, 2048, dtype=torch.bfloat16), 8, experts)
    assert len({kernel.hash for kernel in kernels}) == 6
    assert "__assertfail" in assembly(kernels[0])


def test_the_other_branches(compiled_for):
    kernels = compiled_for("sm90")
    train(torch.empty(20, 5).t(), 3, index=torch.int32, weights_learn=False)
    train(torch.empty(2, 8200, dtype=torch.float16), 1)
    train(torch.empty(2, 8), 0)
    for kernel in kernels:
        assert_fits(kernel, "sm90")
