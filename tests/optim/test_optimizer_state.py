"""State dicts: users store them, so every later release must open these."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

from kernel_loader.optim import FusedAdam, FusedAdamW, FusedLAMB, FusedSGD


def stored(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(optimizer, steps=2):
    (param,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        param.grad = param.detach().sin().contiguous()
        optimizer.step()
    return param


@pytest.mark.parametrize("to_torch", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedAdam, torch.optim.Adam, dict(weight_decay=0.1, amsgrad=True)),
        (FusedAdamW, torch.optim.AdamW, dict(weight_decay=0.3)),
        (FusedSGD, torch.optim.SGD, dict(momentum=0.9, dampening=0.5)),
        (FusedSGD, torch.optim.SGD, {}),
    ],
)
def test_training_resumes_across_libraries(ours, theirs, options, to_torch):
    first, second = (ours, theirs) if to_torch else (theirs, ours)
    source = first([Parameter(torch.randn(4, 3).t())], lr=0.1, **options)
    resumed = second([Parameter(train(source).detach().contiguous())])
    resumed.load_state_dict(stored(source))
    assert_close(train(resumed), train(source))


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLAMB, FusedSGD])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_state_of_half_parameters_is_not_rounded(kind, dtype):
    momentum = dict(momentum=0.9) if kind is FusedSGD else {}
    source = kind([Parameter(torch.randn(50).to(dtype))], master_weights=True, **momentum)
    resumed = kind([copy.deepcopy(train(source))])
    resumed.load_state_dict(source.state_dict())  # copies, so the two do not step each other
    assert_close(train(resumed), train(source), rtol=0, atol=0)
    assert_close(stored(resumed)["state"], stored(source)["state"], rtol=0, atol=0)


def test_float32_moments_from_torch_stay_float32():
    source = torch.optim.Adam([Parameter(torch.randn(50))])
    resumed = FusedAdam([Parameter(train(source).detach().bfloat16())])
    resumed.load_state_dict(stored(source))
    assert_close(stored(resumed)["state"], stored(source)["state"], rtol=0, atol=0)
    assert resumed.state[train(resumed)]["exp_avg"].dtype == torch.float32


def format_1(kind):
    """Never change these: add a new format beside them."""
    shared = dict(lr=0.5, weight_decay=0.0, maximize=False, master_weights=True)
    shared |= dict(kernel_loader_format=1, params=[0])
    state = dict(master_param=torch.tensor([1 + 2**-12]))
    if kind is FusedSGD:
        state |= dict(momentum_buffer=torch.tensor([2.0]))
        group = dict(momentum=0.5, dampening=0.0, nesterov=False)
    else:
        state |= dict(step=torch.tensor(1.0), exp_avg=torch.tensor([0.5]))
        state |= dict(exp_avg_sq=torch.tensor([0.5]))
        group = dict(betas=(0.5, 0.5), eps=0.0)
        adam = dict(amsgrad=False, decoupled_weight_decay=kind is FusedAdamW)
        group |= dict(bias_correction=True) if kind is FusedLAMB else adam
    return {"state": {0: state}, "param_groups": [shared | group]}


@pytest.mark.parametrize(
    ("kind", "master_after"),
    [
        (FusedAdam, 0.5 + 2**-12),
        (FusedAdamW, 0.5 + 2**-12),
        (FusedSGD, 2**-12),
        (FusedLAMB, 0.5 + 2**-13),
    ],
)
def test_format_1(kind, master_after):
    saved, param = format_1(kind), Parameter(torch.ones(1).bfloat16())
    param.grad = torch.ones_like(param)
    optimizer = kind([param])
    assert optimizer.state_dict()["param_groups"][0].keys() == saved["param_groups"][0].keys()
    optimizer.load_state_dict(saved)
    assert stored(optimizer)["param_groups"] == saved["param_groups"]
    assert_close(stored(optimizer)["state"], saved["state"], rtol=0, atol=0)
    optimizer.step()
    assert optimizer.state[param]["master_param"].item() == pytest.approx(master_after, abs=2e-7)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["param_groups"][0].update(kernel_loader_format=2), "has format 2"),
        (lambda s: s["param_groups"][0].update(params=[0, 1]), "group of 2 parameters"),
        (lambda s: s["param_groups"].clear(), "has 0 parameter groups"),
        (lambda s: s.pop("param_groups"), "lacks param_groups"),
        (lambda s: s["state"][0].update(exp_avg=torch.ones(2)), r"exp_avg as \(2,\)"),
        (lambda s: s.update(format_1(FusedSGD)), "lacks exp_avg and exp_avg_sq and step"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    optimizer, saved = FusedAdam([Parameter(torch.ones(1))]), format_1(FusedAdam)
    train(optimizer)
    before = stored(optimizer)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert stored(optimizer) == before


def test_adamw_stays_adamw_and_runs_load_hooks():
    optimizer, seen = FusedAdamW([Parameter(torch.ones(1))]), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: format_1(FusedAdam))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict({})
    assert seen == [1]
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_pickle_names_only_the_public_module():
    optimizer = FusedAdamW([Parameter(torch.randn(5))])
    train(optimizer)
    data = pickle.dumps(optimizer)
    assert b"kernel_loader.optim._" not in data
    assert_close(train(pickle.loads(data)), train(optimizer), rtol=0, atol=0)
