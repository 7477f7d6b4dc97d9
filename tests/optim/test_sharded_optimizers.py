"""FSDP hands an optimizer DTensors. One rank in a process group that sends nothing stands in."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from kernel_loader import record_calls
from kernel_loader.optim import FusedAdamW, FusedLAMB, FusedSGD, clip_grad_norm_
from tests.support.device_steps import pretend_device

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


@pytest.mark.parametrize("kind", [FusedAdamW, FusedSGD])
@pytest.mark.parametrize("alike", [True, False])
def test_an_elementwise_step_runs_on_the_shards(kind, alike, shard):
    from torch.distributed.tensor import Replicate

    weights, grad = torch.randn(2, 4, 3)
    param, plain = torch.nn.Parameter(shard(weights)), torch.nn.Parameter(weights)
    param.grad, plain.grad = shard(grad), grad
    if not alike:
        param.grad = param.grad.redistribute(placements=[Replicate()])
    version = param._version
    with record_calls() as calls:
        kind([param], lr=0.1).step()
    kind([plain], lr=0.1).step()
    assert [*calls.counts] == [f"{kind._op}_{'cpu' if alike else 'reference'}"]
    assert param._version > version or not alike
    assert_close(param.to_local(), plain)


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLAMB])
def test_dtensors_with_settings_on_the_device(kind, shard, monkeypatch):
    pretend_device(monkeypatch)
    weights, grad = torch.randn(2, 4, 3).bfloat16()
    results = []
    for wrap in (shard, torch.clone):
        param = torch.nn.Parameter(wrap(weights))
        param.grad = wrap(grad)
        optimizer = kind([param], torch.tensor(0.1), master_weights=True, capturable=True)
        clip_grad_norm_(param, 1.0)
        for found_inf in (0.0, 1.0):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, found_inf])
            optimizer.step()
        results.append(optimizer.state[param]["master_param"])
    assert_close(results[0].to_local(), results[1])
