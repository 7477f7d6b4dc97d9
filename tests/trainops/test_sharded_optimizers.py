"""FSDP hands an optimizer DTensors. One rank in a process group that sends nothing stands in."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from kernel_loader.optim import FusedAdamW, FusedLAMB, FusedSGD, clip_grad_norm_

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch has no distributed")


@pytest.fixture
def shard():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda tensor: DTensor.from_local(tensor.clone(), mesh, [Shard(0)])
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", [FusedAdamW, FusedSGD, FusedLAMB])
def test_dtensor_parameters_follow_plain_ones(kind, shard):
    weights, grad = torch.randn(2, 4, 3).bfloat16()
    results = []
    for wrap in (shard, torch.clone):
        param = torch.nn.Parameter(wrap(weights))
        param.grad = wrap(grad)
        optimizer = kind([param], lr=0.1, master_weights=True)
        clip_grad_norm_(param, 1.0)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        results.append(optimizer.state[param]["master_param"])
    assert_close(results[0].to_local(), results[1])
