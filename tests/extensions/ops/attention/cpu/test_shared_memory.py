"""Cache writes whose inputs lie in the cache."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader

# All but the first give a storage of its own over the same memory.
ALIASES = {
    "view": lambda x: x,
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "dlpack": lambda x: torch.from_dlpack(x),
}
any_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


@any_backend
@pytest.mark.parametrize("alias", ALIASES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@example(k_start=1, v_start=5, slots=[2, 3])
@given(
    k_start=st.integers(0, 5),
    v_start=st.integers(0, 5),
    slots=st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True),
)
def test_sources_are_read_before_any_slot_is_written(backend, alias, k_start, v_start, slots):
    memory = torch.arange(8.0).view(8, 1, 1)
    k, v = (ALIASES[alias](memory[start : start + len(slots)]) for start in (k_start, v_start))
    caches = [ALIASES[alias](half[None]) for half in memory.chunk(2)]
    want = list(range(8))
    for token, slot in enumerate(slots):
        want[slot], want[4 + slot] = k_start + token, v_start + token
    KernelLoader().load(f"kv_cache_write_{backend}")(k, v, *caches, torch.tensor(slots))
    assert memory.flatten().tolist() == want


@any_backend
def test_slots_are_read_before_any_is_written(backend):
    k_cache, v_cache = torch.zeros(1, 4, 1, 1), torch.zeros(1, 4, 1, 1)
    slots = k_cache.view(-1).view(torch.int32)[:2].copy_(torch.tensor([1, 3]))
    k = torch.tensor([0.0, 7.0]).view(2, 1, 1)
    KernelLoader().load(f"kv_cache_write_{backend}")(k, k + 1, k_cache, v_cache, slots)
    assert v_cache.flatten().tolist() == [0, 1, 0, 8]
