import pytest

from kernel_loader.extensions.ops.attention.adapters.torch_cuda import cudnn_choice, cudnn_trial
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.cudnn_plans import Plans
from tests.extensions.ops.attention.gpus import torch_cuda_stand_in
from tests.extensions.ops.attention.gpus.pretend import pretend
from tests.support.machines import H100, machine


@pytest.fixture
def torch_kernels(monkeypatch):
    """Stand-ins for torch's kernels, on an H100 on which cuDNN has planned nothing yet."""
    pretend(monkeypatch, machine(H100))
    monkeypatch.setattr(cudnn_choice, "_plans", Plans())
    cudnn_trial.passes.cache_clear()
    with torch_cuda_stand_in.installed(monkeypatch) as stand_in:
        yield stand_in
