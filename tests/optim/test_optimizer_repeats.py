"""A repeated step skips the checks of its lists, yet does what a step with all its checks does."""

import copy
import random
import weakref

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

from kernel_loader import record_calls
from kernel_loader._dispatch import ops as _ops
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.optim import FusedAdamW, FusedSGD, _clip, clip_grad_norm_
from tests.support.device_steps import OPTIONS, STOCK, Twins, pretend_device
from tests.support.operators import Operators

pytestmark = pytest.mark.usefixtures("backend")
each_kind = pytest.mark.parametrize("kind", OPTIONS)


@pytest.fixture(params=["cpu", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_PREFER", f"*_{request.param}")
    _ops.forget()
    yield request.param
    _ops.forget()


@pytest.fixture
def checks(monkeypatch):
    """The ops that have been checked in full."""
    ops, check = [], Contract.check
    monkeypatch.setattr(Contract, "check", lambda op, *a: ops.append(op.op) or check(op, *a))
    return ops


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def settled(kind, groups=1, shape=(4, 6), layout=torch.contiguous_format):
    params = [Parameter((drawn(*shape) + i).to(memory_format=layout)) for i in range(4)]
    for param in params:
        param.grad = param.detach().cos()
    optimizer = kind([{"params": params[i::groups]} for i in range(groups)], 0.1, **OPTIONS[kind])
    for _ in range(3):
        optimizer.step()
    return optimizer, params


def by_columns(tensor):
    return tensor.detach().t().contiguous().t()


class Tagged(torch.Tensor):
    pass


TENSOR_CHANGES = {
    "memory": lambda x: x * 2,
    "strides": by_columns,
    "gaps": lambda x: x.repeat(1, 2)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "shorter": lambda x: x[:2].clone(),
    "reshaped": lambda x: x.reshape(-1),
    "bfloat16": lambda x: x.bfloat16(),
    "float64": lambda x: x.double(),
    "negated": lambda x: torch._neg_view(-x),
}
REPLACEMENTS = TENSOR_CHANGES | {
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: x.as_subclass(Tagged),
    "none": lambda x: None,
}


def moment(optimizer):
    return next(iter(optimizer._moments))


def swapping(tensor_of, change):
    return lambda o, p: setattr(tensor_of(o, p), "data", change(tensor_of(o, p).data))


def replacing_state(change):
    return lambda o, p: o.state[p].update({moment(o): change(o.state[p][moment(o)])})


def setting(**values):
    return lambda o, p: o.param_groups[-1].update(values)


def listing(change):
    return lambda o, p: o.param_groups[-1].update(params=change(o.param_groups[-1]["params"]))


def with_gradient(param):
    param.grad = torch.ones_like(param)
    return param


HOLDERS = {
    "param": lambda o, p: p,
    "grad": lambda o, p: p.grad,
    "state": lambda o, p: o.state[p][moment(o)],
}
CHANGES = {
    **{
        f"{holder}.data {name}": swapping(tensor_of, change)
        for holder, tensor_of in HOLDERS.items()
        for name, change in TENSOR_CHANGES.items()
    },
    **{f"state {name}": replacing_state(change) for name, change in REPLACEMENTS.items()},
    "no grad": lambda o, p: setattr(p, "grad", None),
    "sparse grad": lambda o, p: setattr(p, "grad", p.grad.to_sparse()),
    "no state": lambda o, p: o.state.pop(p),
    "count": lambda o, p: o.state[p].get("step", torch.ones(())).add_(5),
    "counts": lambda o, p: [s.get("step", torch.ones(())).fill_(-3) for s in o.state.values()],
    "shared memory": lambda o, p: setattr(p, "data", o.param_groups[-1]["params"][0].data),
    "twice": listing(lambda params: [*params[1:], params[-1]]),
    "reversed": listing(lambda params: params[::-1]),
    "more": listing(lambda params: [*params, with_gradient(Parameter(torch.ones(3)))]),
    "fewer": listing(lambda params: params[1:]),
    "groups": lambda o, p: o.param_groups.reverse(),
    "lr": setting(lr=0.5),
    "no decay": setting(weight_decay=0.0),
    "decay": setting(weight_decay=0.5),
    "nan": setting(lr=float("nan")),
    "moments": setting(amsgrad=True, momentum=0),
    "scale": lambda o, p: setattr(o, "grad_scale", torch.tensor(4.0)),
}


def outcome(kind, change, forgets):
    """The errors and tensors that three steps leave after the change."""
    optimizer, params = settled(kind, groups=2)
    change(optimizer, params[-1])
    errors = []
    for _ in range(3):
        if forgets:
            optimizer._plans.clear()
        try:
            optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            errors.append(str(error))
    states = [dict(optimizer.state.get(param, {})) for param in params]
    return errors, params, [{k: v for k, v in s.items() if v is not None} for s in states]


@pytest.mark.parametrize("kind", [FusedAdamW, FusedSGD])
def test_no_change_goes_unseen(kind):
    for name, change in CHANGES.items():
        (errors, *got), (wanted_errors, *want) = (outcome(kind, change, f) for f in (False, True))
        assert errors == wanted_errors, name
        assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=name)


@each_kind
@pytest.mark.parametrize("groups", [1, 2])
def test_new_gradients_and_rates_need_no_check(kind, groups, checks, backend):
    optimizer, params = settled(kind, groups)
    checks.clear()
    for param in params:
        param.grad = param.grad.clone()
    optimizer.param_groups[0]["lr"] = 0.01
    with record_calls() as calls:
        optimizer.step()
    assert calls.counts == {f"{kind._op}_{backend}": groups}
    assert not checks


@each_kind
@pytest.mark.parametrize("on_device", [False, True])
def test_gradients_that_come_and_go_follow_float64(kind, on_device, monkeypatch):
    if on_device:
        pretend_device(monkeypatch)
    twins, draw = Twins(kind, torch.bfloat16, capturable=on_device), random.Random(0)
    for _ in range(5):
        for param in twins.params[1:]:
            param.grad = torch.zeros_like(param) if draw.random() < 0.6 else None
        for _ in range(3):
            twins.ours.param_groups[0]["lr"] *= 0.7
            twins.next_gradients()
            twins.ours.step()
    twins.assert_agree()


@each_kind
@pytest.mark.parametrize("odd_one", [False, True])
def test_channels_last_follows_float64(kind, odd_one):
    optimizer, params = settled(kind, shape=(2, 3, 4, 5), layout=torch.channels_last)
    exact = [Parameter((drawn(2, 3, 4, 5) + i).double()) for i in range(4)]
    for param, twin in zip(params, exact, strict=True):
        twin.grad = param.grad.double()
    if odd_one:
        params[1].grad = params[1].grad.contiguous()
    stock = STOCK[kind](exact, lr=0.1, **OPTIONS[kind])
    for step in range(6):
        stock.step()
        if step >= 3:
            optimizer.step()
    assert_close([param.double() for param in params], exact, rtol=2e-6, atol=2e-6)


def test_no_tensor_is_kept_and_the_optimizer_can_be_copied():
    optimizer, params = settled(FusedAdamW)
    clip_grad_norm_(params, 1.0), clip_grad_norm_(params, 1.0)
    twin = copy.deepcopy(optimizer)
    twin.step()
    held = [weakref.ref(x) for x in (params[0].grad, *optimizer.state[params[0]].values())]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in held] == [None] * 4


def test_tools_and_new_preferences_are_seen(backend, monkeypatch):
    (optimizer, params), (plain, twins) = settled(FusedSGD), settled(FusedSGD)
    with Operators() as seen:
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    name = "_fused_sgd_" if backend == "reference" else "sgd_step"
    assert any(name in operator for operator in seen.names)
    assert any(name in event.name for event in profile.events())
    plain.step(), plain.step()
    assert_close(params, twins, rtol=0, atol=0)
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*_cpu")
    _ops.forget()
    with record_calls() as calls:
        optimizer.step()
    assert calls.counts == {"sgd_step_reference": 1}


def test_a_torch_without_guards_checks_each_step(checks, monkeypatch):
    monkeypatch.setattr("kernel_loader._dispatch.guard.TensorGuards", None)
    optimizer, _ = settled(FusedSGD)
    checks.clear()
    optimizer.step()
    assert checks == ["sgd_step"]


@pytest.mark.parametrize("name", [name for name in TENSOR_CHANGES if name != "expanded"])
def test_clipping_sees_a_changed_gradient(name, checks, monkeypatch):
    monkeypatch.setattr(_clip, "_plans", {})
    params = [with_gradient(Parameter(drawn(4, 6))) for _ in range(3)]
    clip_grad_norm_(params, 100.0)
    checks.clear()
    clip_grad_norm_(params, 100.0)
    assert not checks
    params[1].grad.data = TENSOR_CHANGES[name](drawn(4, 6))
    for norm_type in (2.0, 2.0, 1.0):
        exact = torch.cat([param.grad.double().flatten() for param in params]).norm(norm_type)
        assert_close(clip_grad_norm_(params, 100.0, norm_type).double(), exact, rtol=1e-6, atol=0)
