"""Weights that share huge pages stay apart."""

import gc
import mmap

import pytest
import torch

from kernel_loader.extensions.runtime.pages import bytes_on_huge_pages

SIZES = [0, 100, 40_001, 3 << 20, 70 << 20, 50_000, 65_537]


def test_a_tensor_keeps_its_bytes_when_its_neighbours_go():
    tensors = [bytes_on_huge_pages(size).fill_(i + 1)[:] for i, size in enumerate(SIZES * 2)]
    assert [t.untyped_storage().nbytes() for t in tensors] == SIZES * 2
    kept = dict([*enumerate(tensors)][::2])
    del tensors
    gc.collect()
    assert all((tensor == i + 1).all() for i, tensor in kept.items())


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_a_tensor_gives_its_memory_back():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    neighbour, large = (bytes_on_huge_pages(size).fill_(1) for size in (1 << 16, 24 << 20))
    before = resident()
    del large
    assert before - resident() > 20 << 20
    assert torch.all(neighbour == 1)
