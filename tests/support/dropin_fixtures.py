import pytest
import torch

from kernel_loader._dispatch import ops
from kernel_loader._dispatch.kernel import Kernel
from tests.support.dropins import Served


@pytest.fixture(autouse=True)
def seeded_and_on_our_kernels(monkeypatch):
    """Some CPUs rank torch's kernels first for some calls; these tests are about ours."""
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "*_cpu")
    ops.forget()
    torch.manual_seed(0)
    yield
    ops.forget()


@pytest.fixture
def served(monkeypatch):
    """Records each call of a loaded kernel."""
    record, call = Served(), Kernel.__call__

    def recording(self, /, *args, **kwargs):
        _, bound, options = self._bind(*args, **kwargs)
        record.add(self.select(*args, **kwargs), bound, options)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(Kernel, "__call__", recording)
    return record
