"""Steps that wait for no device and can be captured. CPU and meta tensors stand in for one."""

import copy

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

from kernel_loader._dispatch import ops
from kernel_loader.extensions.ops.optimizers import fused
from kernel_loader.optim import (
    FusedAdam,
    FusedAdamW,
    FusedLAMB,
    FusedSGD,
    _device,
    _scaling,
    clip_grad_norm_,
)
from tests.support.device_steps import (
    OPTIONS,
    STOCK,
    Twins,
    assert_replays_follow,
    capturing,
    pretend_device,
)
from tests.support.operators import Operators

each_kind = pytest.mark.parametrize("kind", OPTIONS)


@pytest.fixture(params=["fused", "foreach"])
def device(request, monkeypatch):
    """With torch's fused kernels, or without."""
    pretend_device(monkeypatch)
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*_cpu")
    if request.param == "foreach":
        monkeypatch.setattr(fused, "_DISPATCH_KEYS", {})
    ops.forget()
    yield request.param
    ops.forget()


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_replays_follow_float64(kind, dtype, device, monkeypatch):
    graph = assert_replays_follow(kind, dtype, monkeypatch)
    is_fused = any(name.startswith("_fused") for name in graph.names)
    assert is_fused == (device == "fused" and dtype != torch.float64)


@each_kind
@pytest.mark.parametrize("overflows_first", [False, True])
def test_grad_scaler_needs_no_wait(kind, overflows_first, device):
    twins, scaler = Twins(kind, torch.float16), torch.amp.GradScaler("cpu", 64.0)
    for step, overflows in enumerate([overflows_first, False, True, False]):
        twins.next_gradients(scaler.scale(torch.ones(())), overflows)
        with Operators() as seen:
            scaler.step(twins.ours)
        scaler.update()
        is_undamped = kind is FusedSGD and step <= overflows_first
        assert bool(seen.host_reads) == is_undamped
    twins.assert_agree()


def test_other_devices_read_the_flag_before_the_scale(device, monkeypatch):
    monkeypatch.setattr(_device, "_READ_SETTINGS_FREELY", ())
    optimizer = Twins(FusedLAMB, torch.float32).ours
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([0.0, 1.0])
    optimizer.step()
    assert not optimizer.state


@each_kind
def test_a_capturable_step_on_the_meta_device(kind):
    """Reading a value of it raises."""
    params = [Parameter(torch.ones(3, device="meta", dtype=d)) for d in (torch.half, torch.float)]
    optimizer = kind(params, capturable=True, master_weights=True, **OPTIONS[kind])
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.param_groups[0]["lr"] = torch.ones(1, device="meta", dtype=torch.float64)
    optimizer.step()
    optimizer.grad_scale = optimizer.found_inf = torch.ones((), device="meta")
    clip_grad_norm_(params, 1.0)
    optimizer.step()
    assert all(x.is_meta for state in optimizer.state.values() for x in state.values())


def on_meta(kind, **keywords):
    param = Parameter(torch.ones(3, device="meta"))
    param.grad = torch.ones_like(param)
    return kind([param], **OPTIONS[kind], **keywords)


@each_kind
@pytest.mark.parametrize(
    ("keywords", "steps", "change", "cause"),
    [
        ({}, 1, {}, "give Fused.* capturable=True"),
        (dict(capturable=True), 0, {}, "start the state anew"),
        (dict(capturable=True, lr=torch.tensor(0.1)), 1, {}, "lr is a CPU tensor"),
        (dict(capturable=True), 1, dict(weight_decay=torch.ones(())), "weight_decay is a tensor"),
    ],
)
def test_a_capture_that_would_replay_wrongly(kind, keywords, steps, change, cause, monkeypatch):
    optimizer = on_meta(kind, **keywords)
    for _ in range(steps):
        optimizer.step()
    optimizer.param_groups[0].update(change)
    refused = pytest.raises(RuntimeError, match=f"cannot be captured in a graph: .*{cause}")
    with capturing(monkeypatch), Operators() as seen, refused:
        optimizer.step()
    assert len(optimizer.state) == steps
    assert not [name for name in seen.names if name.endswith("_")]


def test_a_capture_leaves_out_no_parameter_and_no_count(monkeypatch):
    counted_on_the_host = on_meta(FusedAdam)
    counted_on_the_host.step()
    counted_on_the_host.param_groups[0]["capturable"] = True
    with capturing(monkeypatch):
        with pytest.raises(RuntimeError, match="step once first"):
            counted_on_the_host.step()
        with pytest.raises(RuntimeError, match="a parameter is on the CPU"):
            Twins(FusedSGD, torch.float32, capturable=True).ours.step()


def test_betas_on_the_device_are_left_to_torch(monkeypatch):
    optimizer, taken = on_meta(FusedAdam, capturable=True), []
    optimizer.step()
    optimizer._torch_update = lambda group, *lists: taken.append(group["betas"])
    optimizer.param_groups[0]["betas"] = tuple(torch.ones(2, device="meta"))
    optimizer.step()
    with capturing(monkeypatch):
        optimizer.step()
        optimizer.found_inf = torch.ones((), device="meta")
        with pytest.raises(RuntimeError, match="reads found_inf on the host"):
            optimizer.step()
    assert len(taken) == 2


@each_kind
@pytest.mark.parametrize("capturable_first", [False, True])
def test_state_moves_between_capturable_and_not(kind, capturable_first, device):
    twins = Twins(kind, torch.bfloat16, torch.tensor(0.125), capturable=capturable_first)
    for _ in range(2):
        twins.next_gradients()
        twins.ours.step()
        saved = copy.deepcopy(twins.ours.state_dict())
        twins.ours = kind(twins.params, torch.tensor(0.5), capturable=not capturable_first)
        twins.ours.load_state_dict(saved)
    twins.next_gradients()
    twins.ours.step()
    twins.assert_agree()


@pytest.mark.parametrize("kind", [FusedAdamW, FusedSGD])
def test_a_state_of_torchs_can_be_captured_at_once_and_goes_back(kind, monkeypatch):
    twins = Twins(kind, torch.float64)
    twins.next_gradients()
    params = [Parameter(param.detach().to("meta")) for param in twins.exact]
    optimizer = kind(params, capturable=True)
    optimizer.param_groups[0]["lr"] = torch.ones((), device="meta")
    optimizer.load_state_dict(twins.stock.state_dict())
    assert optimizer.param_groups[0]["lr"].is_meta
    for param in params:
        param.grad = torch.ones_like(param)
    with capturing(monkeypatch):
        optimizer.step()
    (back := STOCK[kind](params)).load_state_dict(optimizer.state_dict())
    assert back.state[params[0]].keys() == twins.stock.state[twins.exact[0]].keys()
    assert all(value.is_meta for value in back.state[params[0]].values())


def test_counts_that_grad_scaler_moved_are_saved_on_the_host():
    class OnDevice(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    twins = Twins(FusedLAMB, torch.float32)
    twins.ours.step()
    state = twins.ours.state[twins.params[0]]
    state["step"] = state["step"].as_subclass(OnDevice)
    assert twins.ours.state_dict()["state"][0]["step"].is_cpu
    assert not state["step"].is_cpu


def test_a_rate_of_many_elements_is_refused():
    optimizer = on_meta(FusedLAMB, capturable=True)
    optimizer.param_groups[0]["lr"] = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match="lr has 2 elements"):
        optimizer.step()


@pytest.mark.parametrize(
    ("dtype", "operator"),
    [
        (torch.float32, "_foreach_mul_"),
        (torch.bfloat16, "_foreach_mul_"),
        (torch.float16, "_amp_foreach_non_finite_check_and_unscale_"),
    ],
)
def test_clipping_is_one_pass_to_measure_and_one_to_scale(dtype, operator, device, monkeypatch):
    monkeypatch.setattr(_scaling, "_UNSCALE_FLOAT16", ("cpu",))
    factors, multiply = [], torch._foreach_mul_
    monkeypatch.setattr(torch, "_foreach_mul_", lambda xs, x: factors.append(x) or multiply(xs, x))
    params = [Parameter(torch.ones(64, dtype=dtype)) for _ in range(4)]
    for param in params:
        param.grad = torch.full_like(param, 2**15)
    with Operators() as seen:
        norm = clip_grad_norm_(params, 2**-9)  # the factor is far below float16's least number
    assert [name for name in seen.names if "foreach" in name] == ["_foreach_norm", operator]
    assert all(factor.dtype == dtype for factor in factors)
    assert not seen.host_reads
    assert seen.largest <= 8 * len(params)
    assert norm == 2**19
    assert_close([p.grad for p in params], [torch.full_like(p, 2**-13) for p in params])
