"""Stock optimizers and ours on the same settings: what they take we take, with the same answer."""

import copy
import io
import math
import random

import pytest
import torch
from torch.nn import Parameter
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from kernel_loader import record_calls
from kernel_loader.optim import FusedAdam, FusedAdamW, FusedLAMB, FusedSGD, clip_grad_norm_

TORCH = {FusedAdam: torch.optim.Adam, FusedAdamW: torch.optim.AdamW, FusedSGD: torch.optim.SGD}
each_kind = pytest.mark.parametrize("kind", TORCH)
pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dup")


@pytest.fixture
def served():
    """The number of calls of each extension."""
    with record_calls() as calls:
        yield calls.counts


def new_params(*dtypes):
    generator = torch.Generator().manual_seed(0)
    dtypes = dtypes or (torch.float32, torch.float32)
    return [Parameter(torch.randn(5, 3, dtype=dtype, generator=generator)) for dtype in dtypes]


def give_grads(params, step):
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = torch.randn(param.shape, dtype=param.dtype, generator=generator)


def train(optimizer, params, steps=range(3)):
    for step in steps:
        give_grads(params, step)
        optimizer.step()
    return params


def with_momentum(kind):
    return dict(momentum=0.9) if kind in (FusedSGD, torch.optim.SGD) else {}


def stored(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_agree(run, kind):
    assert_close(run(kind), run(TORCH[kind]), rtol=2e-5, atol=2e-5, equal_nan=True)


def two(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1, 0.0, 10), lr_scheduler.StepLR(optimizer, 3)]


SCHEDULES = {
    "LambdaLR": (lambda step: 1 - step / 8,),  # goes well below zero
    "MultiplicativeLR": (lambda step: 0.9,),
    "StepLR": (2,),
    "MultiStepLR": ([2, 5],),
    "ConstantLR": (),
    "LinearLR": (0.1, 0.0, 10),
    "ExponentialLR": (0.9,),
    "PolynomialLR": (7, 2.0),
    "CosineAnnealingLR": (5,),
    "CosineAnnealingWarmRestarts": (4,),
    "CyclicLR": (0.01, 0.1, 3),
    "OneCycleLR": (0.1, 12),
    "ReduceLROnPlateau": ("min", 0.5, 1),
}


@each_kind
@pytest.mark.parametrize("name", [*SCHEDULES, "SequentialLR", "ChainedScheduler"])
@pytest.mark.parametrize("number", [float, torch.tensor])
def test_every_scheduler_stays_on_our_kernel(kind, name, number, served):
    def run(make):
        params = new_params()
        optimizer = make(params, lr=number(0.1), **with_momentum(make))
        if name == "SequentialLR":
            schedule = lr_scheduler.SequentialLR(optimizer, two(optimizer), [11])
        elif name == "ChainedScheduler":
            schedule = lr_scheduler.ChainedScheduler(two(optimizer))
        else:
            schedule = getattr(lr_scheduler, name)(optimizer, *SCHEDULES[name])
        for step in range(12):
            train(optimizer, params, [step])
            schedule.step(*[1.0] * (name == "ReduceLROnPlateau"))
        return params

    assert_agree(run, kind)
    assert served == {f"{kind._op}_cpu": 12}


@pytest.mark.parametrize("kind", [*TORCH, FusedLAMB])
def test_a_rate_that_rounds_below_zero_steps_saves_and_loads(kind):
    params = new_params()
    optimizer = kind(params)
    optimizer.param_groups[0]["lr"] = -2e-21
    resumed = kind(params)
    resumed.load_state_dict(stored(optimizer))
    assert resumed.param_groups[0]["lr"] == -2e-21
    assert_close(train(resumed, params), new_params(), rtol=0, atol=0)


def drawn_settings(draw, kind, wild):
    """`wild` adds values that only a group or a later change can bring."""
    numpy = pytest.importorskip("numpy")
    forms = [float, float, numpy.float64, numpy.float32, torch.tensor, lambda x: torch.tensor([x])]

    def number(*values, odd=()):
        return draw.choice(forms)(draw.choice([*values, *(odd if wild else ())]))

    def flag():
        return draw.choice([False, True, None, 0, 1, numpy.True_, torch.tensor(True), "yes"])

    settings = dict(
        lr=draw.choice([number(0.0, 0.1, 0.03, odd=[-0.1, math.nan]), 1, True]),
        weight_decay=number(0.0, 0.0, 0.25, odd=[-0.25]),
        maximize=flag(),
    )
    if kind is FusedSGD:
        settings["momentum"] = number(0.0, 0.5, 1.5, odd=[-0.5])
        settings["dampening"] = number(0.0, 0.0, -0.5, 2.0)
        settings["nesterov"] = flag()
    else:
        form, pair = draw.choice(forms), draw.choice([tuple, list])
        betas = [draw.choice([0.0, 0.5, 0.875, *[-0.5, 1.5][: 2 * wild]]), 0.75]
        settings["betas"] = draw.choice([pair(map(form, betas)), numpy.array(betas)])
        settings["eps"] = number(0.01, 0.5, math.inf, odd=[-8.0])
        settings["amsgrad"] = flag()
    if kind is FusedAdam and "decoupled_weight_decay" in TORCH[kind](new_params()).defaults:
        settings["decoupled_weight_decay"] = flag()
    return {name: value for name, value in settings.items() if draw.random() < 0.6}


@each_kind
def test_drawn_settings(kind):
    def run(make, seed):
        draw = random.Random(seed)
        dtypes = [torch.float32] * 3 + [torch.float64, torch.complex64]
        params = new_params(*draw.choices(dtypes, k=3))
        listed = [(f"p{i}", p) for i, p in enumerate(params)] if seed % 2 else params
        groups = [
            {"params": listed[:2] + listed[:1] * (seed % 7 == 0)},
            {"params": listed[2:], **drawn_settings(draw, kind, wild=True)},
        ]
        how = draw.choice([{}, {}, dict(foreach=False), dict(foreach=True), dict(fused=False)])
        optimizer = make(groups, **drawn_settings(draw, kind, wild=False), **how)
        train(optimizer, params, range(2))
        later = drawn_settings(draw, kind, wild=True)
        later.pop("amsgrad", None)
        optimizer.param_groups[0].update(later)
        return train(optimizer, params, range(2, 4)), optimizer.state_dict()["state"]

    compared = 0
    for seed in range(250):
        try:
            want = run(TORCH[kind], seed)
        except (ValueError, TypeError, RuntimeError):
            continue
        got = run(kind, seed)
        assert_close(
            got, want, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"seed {seed}: {{}}".format
        )
        compared += 1
    assert compared >= 20


@pytest.mark.parametrize("kind", [FusedAdam, FusedAdamW, FusedLAMB])
def test_omegaconf_and_numpy_settings_are_stored_as_plain_numbers(kind):
    betas = pytest.importorskip("omegaconf").OmegaConf.create([0.5, 0.75])
    numpy = pytest.importorskip("numpy")
    first, second = params = new_params()
    groups = [{"params": first}, {"params": second, "betas": betas, "lr": numpy.float32(0.5)}]
    optimizer = kind(groups, numpy.float64(0.5), betas, maximize=numpy.False_)
    for group in stored(optimizer)["param_groups"]:
        assert (group["lr"], group["betas"], group["maximize"]) == (0.5, (0.5, 0.75), False)
    optimizer.param_groups[0]["betas"] = betas
    twins = new_params()
    assert_close(train(optimizer, params), train(kind(twins, 0.5, (0.5, 0.75)), twins))


@each_kind
@pytest.mark.parametrize("keyword", ["foreach", "fused"])
def test_a_choice_among_torchs_kernels_leaves_ours(kind, keyword, served):
    def run(make):
        params = new_params()
        optimizer = make(params, 0.1, **{keyword: True}, **with_momentum(make))
        assert optimizer.param_groups[0][keyword]
        return train(optimizer, params)

    assert_agree(run, kind)
    assert served == {f"{kind._op}_cpu": 3}


def test_capturable_on_the_cpu_is_an_ordinary_step(served):
    params, twins = new_params(), new_params()
    train(FusedAdamW(params, torch.tensor(0.1), capturable=True), params)
    assert_close(params, train(torch.optim.AdamW(twins, 0.1), twins))
    assert served == {"adam_step_cpu": 3}


def test_capturable_on_a_device_reads_nothing_on_the_host(monkeypatch):
    """torch steps a parameter that is listed twice. Reading a value of the meta device raises."""
    monkeypatch.setitem(
        torch.optim.Adam.__init__.__globals__, "_get_capturable_supported_devices", lambda: ["meta"]
    )
    param = Parameter(torch.ones(3, device="meta"))
    optimizer, param.grad = FusedAdam([param] * 2, capturable=True), torch.ones_like(param)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    optimizer.step()
    optimizer.step()
    assert optimizer.state[param]["step"].is_meta


@each_kind
def test_a_step_can_be_differentiated(kind):
    def run(make):
        leaf, grad = new_params(torch.float64, torch.float64)
        param = leaf.clone()
        param.grad = grad
        extra = with_momentum(make) or dict(eps=0.5)
        make([param], lr=0.1, weight_decay=0.0, differentiable=True, **extra).step()
        return param, torch.autograd.grad(param.sum(), [leaf, grad], materialize_grads=True)

    assert_agree(run, kind)


@pytest.mark.parametrize("options", [{}, dict(momentum=0.9, nesterov=True), dict(momentum=0.5)])
@pytest.mark.parametrize("scaled", [False, True])
def test_sparse_gradients_beside_dense_ones(options, scaled):
    def run(make):
        table, dense = params = new_params()
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        optimizer = make(params, 0.1, **options)
        for rows in ([0, 2, 2], [1], [2, 4]):
            optimizer.zero_grad()
            found = torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True)
            scaler.scale((found @ dense.t()).sin().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return params

    assert_agree(run, FusedSGD)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_stay_float32_in_torchs_hands(kind, dtype, served):
    (half,) = new_params(dtype)
    wide = Parameter(half.detach().float())
    ours = kind([half, half], 1e-4, master_weights=True, **with_momentum(kind))
    theirs = TORCH[kind]([wide, wide], 1e-4, **with_momentum(kind))
    for step in range(3):
        wide.grad = train(ours, [half], [step])[0].grad.float()
        theirs.step()
    assert not served
    assert_close(ours.state[half]["master_param"], wide.detach(), rtol=0, atol=0)
    assert_close(half, wide.to(dtype), rtol=0, atol=0)


def test_small_float16_gradients_do_not_underflow_in_torchs_hands():
    param = Parameter(torch.zeros(3, dtype=torch.float16))
    param.grad = torch.full_like(param, 1e-4)
    FusedAdam([param, param], lr=0.5).step()
    assert param.tolist() == [-1] * 3


def test_a_model_cast_after_the_first_step():
    def run(make):
        params = new_params()
        train(optimizer := make(params, 0.1, momentum=0.9), params)
        params[0].data = params[0].data.double()
        return train(optimizer, params)

    assert_agree(run, FusedSGD)


class WithoutForeach(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert "_foreach" not in operator.name()
        result = operator(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        return args[0] if operator._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)


@each_kind
def test_a_subclass_with_few_operators(kind):
    def run(make):
        weights, grad = (WithoutForeach(param.detach()) for param in new_params())
        weights.grad = grad
        (torch.nn.utils.clip_grad_norm_ if make is not kind else clip_grad_norm_)(weights, 1.0)
        make([weights], 0.1).step()
        return weights.inner

    assert_agree(run, kind)


@each_kind
def test_closure_and_hooks_with_complex_parameters(kind):
    def run(make):
        params, events = new_params(torch.complex64, torch.float32), []
        optimizer = make(params, 0.1, **with_momentum(make))
        optimizer.register_step_pre_hook(lambda *_: events.append(1))
        optimizer.register_step_post_hook(lambda *_: events.append(2))

        def closure():
            optimizer.zero_grad()
            (loss := sum(param.abs().square().sum() for param in params)).backward()
            return loss

        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(3)], params, events

    assert_agree(run, kind)


@each_kind
@pytest.mark.parametrize("to_torch", [False, True])
def test_named_and_complex_state_resumes_across_libraries(kind, to_torch):
    first, second = (kind, TORCH[kind]) if to_torch else (TORCH[kind], kind)
    params = new_params(torch.complex64, torch.float32)
    source = first(zip("ab", params, strict=True), 0.1, foreach=True, **with_momentum(kind))
    twins = copy.deepcopy(train(source, params))
    source.state["epoch"] = {"count": 3}
    resumed = second(twins)
    resumed.load_state_dict(stored(source))
    assert resumed.param_groups[0]["param_names"] == ["a", "b"]
    assert resumed.state["epoch"] == {"count": 3}
    assert_close(train(resumed, twins), train(source, params))


def test_a_state_of_an_old_torch_loads():
    params = new_params()
    source = torch.optim.Adam(params, 0.1)
    twins, saved = copy.deepcopy(train(source, params)), stored(source)
    kept = ("params", "lr", "betas", "eps", "weight_decay")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in kept}]
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    (resumed := FusedAdam(twins)).load_state_dict(saved)
    assert_close(train(resumed, twins), train(source, params))


FAMILIES = {FusedAdam: "Adam", FusedAdamW: "Adam", FusedSGD: "SGD", FusedLAMB: "LAMB"}
STOCK = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_state_of_another_optimizer_changes_nothing(kind, steps):
    optimizer = kind(params := new_params(), 0.5, **with_momentum(kind))
    train(optimizer, params)
    before = stored(optimizer)
    others = {getattr(torch.optim, name): name for name in STOCK} | FAMILIES
    for other in (other for other, family in others.items() if family != FAMILIES[kind]):
        train(source := other(twins := new_params()), twins, range(steps))
        with pytest.raises(ValueError, match=f"not from an optimizer like {kind.__name__}"):
            optimizer.load_state_dict(source.state_dict())
    after = stored(optimizer)
    assert after["param_groups"] == before["param_groups"]
    assert_close(after["state"], before["state"], rtol=0, atol=0)


def test_drawn_clipping():
    def run(clip, seed):
        draw = random.Random(seed)
        dtypes = [torch.float32] * 4 + [torch.float64, torch.complex64]
        give_grads(params := new_params(*draw.choices(dtypes, k=draw.randint(1, 3))), seed)
        max_norm = draw.choice([0, 1, -1.0, "0.5", True, math.inf, math.nan, 1e39, torch.ones(1)])
        norm_type = draw.choice([2, 2, 1, 0, 0.5, -1, "inf", "2", -math.inf, torch.tensor(3)])
        listed = draw.choice([params, iter(params), params[0], params + params[:1]])
        norm = clip(listed, max_norm, norm_type, False, draw.choice([None, False, True]))
        return norm, [param.grad for param in params]

    for seed in range(200):
        want = run(torch.nn.utils.clip_grad_norm_, seed)
        assert_close(run(clip_grad_norm_, seed), want, equal_nan=True, msg=f"{seed}: {{}}".format)


def test_clipping_an_exhausted_generator_warns():
    with pytest.warns(UserWarning, match="empty generator"):
        assert clip_grad_norm_((param for param in ()), 1.0) == 0


def test_clipping_compiles_into_one_graph():
    give_grads(params := new_params(), 0)
    give_grads(twins := new_params(), 0)
    clip = torch.compile(lambda: clip_grad_norm_(params, 0.5), fullgraph=True, backend="eager")
    assert_close(clip(), torch.nn.utils.clip_grad_norm_(twins, 0.5))
    assert_close([param.grad for param in params], [twin.grad for twin in twins])
