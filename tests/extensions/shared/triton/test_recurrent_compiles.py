"""The steps of the convolution and of the two recurrences, compiled for GPUs and never run."""

import pytest

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.recurrent.samples import conv_case, delta_case, scan_case
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assert_fits,
    has_wide_loads,
    has_wide_stores,
)

pytestmark = pytest.mark.slow


def step(tokens):
    cases = {
        "causal_conv1d": conv_case("step", tokens, 6144, kept=4),
        "gated_delta_rule": delta_case("step", tokens, (2, 4, 128, 128)),
        "selective_scan": scan_case("step", tokens, (1, 4, 128, 64)),
    }
    for op, case in cases.items():
        KernelLoader(strict=True).load(f"{op}_triton")(**case.arguments("bfloat16"))


@pytest.mark.parametrize("target", TARGETS)
def test_typical_layers(target, compiled_for):
    kernels = compiled_for(target)
    step((1, 1))
    assert len(kernels) == 3
    for kernel in kernels:
        assert_fits(kernel, target)
    assert all(has_wide_loads(kernel) and has_wide_stores(kernel) for kernel in kernels[1:])
