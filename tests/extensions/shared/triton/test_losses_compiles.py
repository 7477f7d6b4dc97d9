"""The losses' kernels, compiled for real GPUs and never run."""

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


def train(op, *tensors, **options):
    target = torch.zeros(tensors[0].shape[:-1], dtype=options.pop("index", torch.int64))
    kernel = KernelLoader(strict=True).load(f"{op}_triton")
    loss = kernel(tensors[0].requires_grad_(), *tensors[1:], target, **options)
    torch.autograd.grad(loss, tensors[0], torch.ones_like(loss))


def logits(rows, classes, dtype=torch.bfloat16):
    return torch.empty(rows, classes, dtype=dtype)


def assert_fast(kernels, target):
    named = {kernel.name: kernel for kernel in kernels}
    for kernel in kernels:
        assert_fits(kernel, target)
    assert has_wide_loads(named["row_losses"]) and has_wide_loads(named["logit_gradients"])
    assert has_wide_stores(named["logit_gradients"])
    assert "tt.assert" in named["row_losses"].asm["ttgir"]
    assert not any("atom" in kernel.asm["ttgir"] for kernel in kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_a_language_models_loss(target, compiled_for):
    kernels = compiled_for(target)
    train("cross_entropy", logits(1024, 128256))
    assert_fast(kernels, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_head_of_odd_size_with_every_option(target, compiled_for):
    kernels = compiled_for(target)
    options = dict(softcap=30.0, logit_scale=0.5, label_smoothing=0.1)
    train("linear_cross_entropy", logits(2, 8), logits(50257, 8), **options)
    assert_fast(kernels, target)


@pytest.mark.oldest_triton
def test_new_sizes_compile_nothing_new(compiled_for):
    kernels = compiled_for("sm90")
    for rows, classes, ignore_index in [(2, 4112, -100), (17, 5000, 1), (32, 8008, 0)]:
        train("cross_entropy", logits(rows, classes), ignore_index=ignore_index)
    assert len({kernel.hash for kernel in kernels}) == 3
    assert "__assertfail" in assembly(kernels[0])


def test_the_other_branches(compiled_for):
    kernels = compiled_for("sm90")
    narrow = logits(6, 10, torch.float32).view(2, 3, 10)[:, 1:, ::2]
    train("cross_entropy", narrow, reduction="sum", index=torch.int32, ignore_index=2**40)
    train("linear_cross_entropy", torch.ones(2, 8), torch.ones(64, 8), logit_scale=2.0)
    train("cross_entropy", logits(1, 2**30 + 1, torch.float16), reduction="none")  # 64-bit sizes
    for kernel in kernels:
        assert_fits(kernel, "sm90")
