"""How a bad index is reported."""

import io

import pytest
import torch

from kernel_loader import KernelLoader


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("error", [IndexError, ValueError])
def test_a_label_out_of_range_raises_what_torch_does_and_what_ops_do(backend, error):
    with pytest.raises(error, match="target holds 7"):
        KernelLoader().load(f"cross_entropy_{backend}")(torch.ones(1, 5), torch.tensor([7]))


@pytest.mark.filterwarnings("ignore")
def test_a_reference_keeps_its_assertions_in_a_saved_jit_trace():
    write = KernelLoader().load("kv_cache_write_reference")

    def written(slots):
        cache, new = torch.zeros(2, 4, 1, 8), torch.ones(1, 1, 8)
        write(new, new, cache, cache.clone(), slots)
        return cache.sum((2, 3)).flatten()

    torch.jit.save(torch.jit.trace(written, torch.tensor([1])), file := io.BytesIO())
    traced = torch.jit.load(io.BytesIO(file.getvalue()))

    assert traced(torch.tensor([6])).tolist() == [0, 0, 0, 0, 0, 0, 8, 0]
    with pytest.raises(torch.jit.Error, match="slots must each be -1 or a slot"):
        traced(torch.tensor([8]))
    with pytest.raises(ValueError, match="slots must each be -1 or a slot"):
        torch.jit.trace(written, torch.tensor([8]))
