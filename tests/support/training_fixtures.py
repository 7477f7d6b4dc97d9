import pytest
import torch

from kernel_loader._dispatch import ops


@pytest.fixture(params=["cpu", "reference"])
def backend(request, monkeypatch):
    """Leaves the optimizers only this backend, so that no other can answer for it."""
    other = {"cpu": "reference", "reference": "cpu"}[request.param]
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", f"*_{other}")
    ops.forget()
    yield request.param
    ops.forget()


@pytest.fixture(autouse=True)
def seeded_and_threads_restored():
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)
