"""A server frees the blocks of a paged cache that have left the window."""

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.attention.samples.paged import paged_case, textbook


def assert_ignores_freed_blocks(kernel, queries):
    lengths, left = (90, 131, 24), 31
    case = paged_case("freed", lengths, queries, (2, 1), 16, 8, window=(left, 0))
    arguments = case.arguments("float16")
    wide = {n: x.double() for n, x in arguments.items() if n in ("q", "k_cache", "v_cache")}
    expected = textbook(**arguments | wide)
    for blocks, length in zip(arguments["block_table"], lengths, strict=True):
        freed = blocks[: max(length - queries - left, 0) // 8].long()
        arguments["k_cache"][freed] = arguments["v_cache"][freed] = torch.nan
    torch.testing.assert_close(kernel(**arguments).double(), expected, rtol=0, atol=0.003)


@pytest.mark.parametrize("queries", [1, 3, 20])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_they_may_hold_anything(backend, queries):
    assert_ignores_freed_blocks(KernelLoader().load(f"paged_attention_{backend}"), queries)
