import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.case import Draw


@pytest.fixture
def attention():
    """Ours, loaded by name, so that no fallback can answer for it."""
    return KernelLoader(strict=True).load("flash_attention_cpu")


@pytest.fixture
def draw():
    return Draw(0, torch.float32)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def nan_in_new_tensors():
    """An element that a kernel leaves unwritten then shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    assert torch.empty(1).isnan()
    yield
    torch._C._set_deterministic_algorithms(before)
