"""Hand-written layers: what a recording recognises, and all that must make it step back."""

import copy
import functools
import itertools
import math
import pickle
import random
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize, unpatch
from kernel_loader._patching.recording import programs
from tests.support.drawn import seeded
from tests.support.operators import Operators
from tests.support.plain_models import CLOSE, Block, counted, randomized

X = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.ones(32)), nn.Parameter(torch.ones(32))
        self.a, self.b, self.both = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(32, 128)
        self.c, self.act, self.drop = nn.Linear(64, 32), nn.SiLU(), nn.Dropout(0.5)
        self.eps, self.flag, self.settings, self.log = 1e-3, False, SimpleNamespace(scale=1), []


def pair(forward):
    """A stock layer with this `forward`, and a patched one."""
    stock = randomized(type("Own", (Parts,), {"forward": forward})())
    return stock, patch(copy.deepcopy(stock))


def rms(s, x):
    return s.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + s.eps)


def mlp(s, x):
    return s.c(s.act(s.a(x)) * s.b(x))


def halves(s, x):
    up, gate = s.both(x).chunk(2, dim=-1)
    return s.c(up * F.gelu(gate))


def widened(s, x):
    x = x.contiguous()
    dtype, wide = x.dtype, x.float()
    return (wide / ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt()).to(dtype)


def centered(s, x):
    spread = x.var(-1, keepdim=True, unbiased=False)
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(spread + s.eps) * s.weight + s.shift


def spelled_out(s, x):
    h = s.a(x)
    return s.c(0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))))


FUSED = {"linear": 2}
SPELLINGS = {
    "rms": (rms, {"rms_norm": 1}),
    "rms, widened": (widened, {"rms_norm": 1}),
    "rms, offset": (lambda s, x: F.rms_norm(x, (32,), eps=s.eps) * (1 + s.weight), {"rms_norm": 1}),
    "rms, flattened": (lambda s, x: rms(s, x.reshape(-1, 32)).view(x.shape), {"rms_norm": 1}),
    "layer norm": (centered, {"layer_norm": 1}),
    "layer norm, called": (
        lambda s, x: F.layer_norm(x, s.weight.shape, s.weight, None, 1e-5),
        {"layer_norm": 1},
    ),
    "gated": (mlp, FUSED),
    "gated, contiguous": (
        lambda s, x: s.c((s.b(x.contiguous()) * F.silu(s.a(x).contiguous())).contiguous()),
        FUSED,
    ),
    "gated, by sigmoid": (lambda s, x: s.c((h := s.a(x)) * h.sigmoid() * s.b(x)), FUSED),
    "gated, in halves": (halves, {"linear": 2, "gelu_and_mul": 1}),
    "plain": (lambda s, x: s.drop(s.c(s.drop(F.relu(s.a(x), inplace=True)))) + x, FUSED),
    "plain, spelled out": (spelled_out, FUSED),
}


@pytest.mark.parametrize(("forward", "ops"), SPELLINGS.values(), ids=SPELLINGS)
def test_any_spelling_is_recognised(forward, ops):
    stock, ours = pair(forward)
    x = X.clone().requires_grad_()
    got, want = ours(x), copy.deepcopy(stock).double()(x.double()).float()
    assert_close(got, want, **CLOSE)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (got, want)), **CLOSE)
    with torch.no_grad(), counted() as calls:
        assert_close(ours(X), want, **CLOSE)
    assert calls == ops
    assert not re.search("Own .* left alone", describe(ours))


def scaled(s, x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + s.eps)


LOOKALIKES = {
    "eps outside": lambda s, x: s.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-9),
    "clamped far out": lambda s, x: rms(s, x).clamp(max=1e4),
    "unbiased": lambda s, x: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + s.eps),
    "other axis": lambda s, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + s.eps),
    "by the batch": lambda s, x: rms(s, x) * 2 / x.shape[0],
    "rounded": lambda s, x: s.weight * (x * scaled(s, x)).bfloat16().float(),
    "in place": lambda s, x: x.mul_(scaled(s, x)),
}


@pytest.mark.parametrize("forward", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_similar_formula_runs_its_own_code(forward):
    stock, ours = pair(forward)
    with counted() as calls:
        assert torch.equal(ours(X.clone()), stock(X.clone()))
    assert not calls
    assert re.search("Own +1 +left alone", describe(ours))


FLAG, STATE = False, SimpleNamespace(flag=False)
CONDITIONS = {
    "training": lambda s, x: s.training,
    "a child's training": lambda s, x: s.drop.training,
    "attribute": lambda s, x: s.flag,
    "new attribute": lambda s, x: getattr(s, "later", False),
    "settings": lambda s, x: s.settings.scale != 1,
    "list": lambda s, x: len(s.log) > 0,
    "dtype": lambda s, x: x.dtype is torch.bfloat16,
    "weight's dtype": lambda s, x: s.weight.dtype != torch.float32,
    "rank": lambda s, x: x.dim() == 2,
    "rows": lambda s, x: x.shape[-2] > 4,
    "rows in a set": lambda s, x: x.size(-2) in {5},
    "length": lambda s, x: len(x) == 3,
    "layout": lambda s, x: not x.is_contiguous(),
    "values": lambda s, x: x.sum() > 1000,
    "gradients": lambda s, x: torch.is_grad_enabled(),
    "autocast": lambda s, x: torch.is_autocast_enabled("cpu"),
    "type": lambda s, x: type(x) is torch.Tensor,
    "global": lambda s, x: FLAG,
    "global object": lambda s, x: STATE.flag,
    "chance": lambda s, x: random.random() < 0.5,
    "torch's chance": lambda s, x: torch.rand(()) < 0.5,
}


@pytest.mark.parametrize("formula", [rms, mlp])
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_every_branch_is_followed(condition, formula, monkeypatch):
    both = pair(lambda s, x: -formula(s, x) if condition(s, x) else formula(s, x))
    seeds = itertools.count()

    def agree(x=X, tolerance=1e-4):
        seed, outs = next(seeds), []
        for layer in both:
            random.seed(seed), torch.manual_seed(seed)
            outs.append(layer(x))
        assert outs[0].dtype is outs[1].dtype
        assert (outs[0] - outs[1]).norm() <= tolerance * outs[0].norm()

    with torch.no_grad():
        for x in (X, X[0], X.repeat(1, 2, 1)[:, :5], X.transpose(0, 1), X + 100):
            agree(x)
        with torch.autocast("cpu"):
            agree(tolerance=0.03)
    agree()
    for change in (
        lambda s: s.train(),
        lambda s: vars(s).update(flag=True, later=True, eps=0.5),
        lambda s: (vars(s.settings).update(scale=2), s.log.append(1)),
        lambda s: monkeypatch.setitem(globals(), "FLAG", True),
        lambda s: monkeypatch.setattr(STATE, "flag", True),
    ):
        for layer in both:
            change(layer)
        agree()
    for layer in both:
        layer.bfloat16()
    agree(X.bfloat16(), 0.03)


def test_a_closure_is_followed():
    factor = 1.0
    stock, ours = pair(lambda s, x: rms(s, x) * factor)
    with counted() as calls:
        ours(X)
    factor = 2.0
    assert_close(ours(X), stock(X), **CLOSE)
    assert calls == {"rms_norm": 1}


SEEN = {}


def keeps(s, x):
    s.last = out = rms(s, x)
    return out


def notes(s, x):
    SEEN["last"] = x
    return rms(s, x)


def test_effects_happen_once_for_each_call_and_never_for_a_recording(capsys):
    forwards = keeps, notes, lambda s, x: print("called") or s.log.append(x) or rms(s, x)
    layers = [type("Own", (Parts,), {"forward": forward})() for forward in forwards]
    state = torch.get_rng_state()
    describe(patch(nn.ModuleList(layers)))
    assert torch.equal(torch.get_rng_state(), state) and sys.getprofile() is None
    assert not (hasattr(layers[0], "last") or SEEN or layers[2].log or capsys.readouterr().out)
    outs = [layer(X) for layer in layers]
    assert layers[0].last is outs[0] and SEEN.pop("last") is X and len(layers[2].log) == 1
    assert capsys.readouterr().out == "called\n"


def test_a_result_that_may_be_none_is_not_assumed():
    class Maybe(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else None

    def forward(s, x):
        extra = s.drop(x)
        return mlp(s, x) if extra is None else mlp(s, x) + extra

    stock = randomized(type("Own", (Parts,), {"forward": forward})())
    stock.drop = Maybe()
    ours = patch(copy.deepcopy(stock))
    for x in (X.abs(), -X.abs()):
        assert_close(ours(x), stock(x), **CLOSE)


def test_an_argument_that_only_looks_optional_and_a_shape_that_is_handed_on():
    _, gated = pair(lambda s, x, gate=None: rms(s, x) * F.silu(gate.float()))
    _, shaped = pair(lambda s, x: (mlp(s, x), x.shape))
    with torch.no_grad(), counted() as calls:
        assert_close(gated(X, X.cos()), rms(gated, X) * F.silu(X.cos()), **CLOSE)
        assert shaped(X)[1].numel() == X.numel()
    assert calls == {"rms_norm": 1, "silu_and_mul": 1, "linear": 2}


def test_a_setting_that_always_changes_stops_being_recorded(monkeypatch):
    monkeypatch.setattr(programs, "_MOST_FOR_A_LAYER", 2)
    stock, ours = pair(rms)
    with counted() as calls:
        for step in range(5):
            stock.eps = ours.eps = 0.1 + step
            assert_close(ours(X), stock(X), **CLOSE)
    assert calls == {"rms_norm": 2}


def test_recognising_ignores_the_callers_modes():
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        layer = patch(type("Own", (Parts,), {"forward": rms})())
    assert re.search("Own +1 +rms_norm", describe(layer))


@pytest.mark.parametrize("make", [patch, quantize])
def test_a_block_is_five_calls_whoever_watches(make):
    stock = randomized(Block())
    ours, want = make(copy.deepcopy(stock)), stock(X)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with torch.no_grad(), counted() as calls, Operators() as seen:
            got = each(X)
        assert (got - want).norm() < (1e-5 if make is patch else 0.02) * want.norm()
        assert calls == {"linear": 4, "flash_attention": 1}
        assert [name.partition("_")[0] for name in seen.names].count("fused") == 4
        assert not {"add", "gelu", "native_layer_norm"} & {*seen.names}
    if make is patch:
        assert torch.equal(unpatch(ours)(X), want)
        assert [*map(type, ours.modules())] == [*map(type, stock.modules())]


def test_a_hook_on_any_part_of_a_block_runs():
    stock = randomized(Block())
    ours = patch(copy.deepcopy(stock))
    for both in zip(stock.modules(), ours.modules(), strict=True):
        hooks = [layer.register_forward_hook(lambda _, __, out: out / 2) for layer in both]
        with torch.no_grad():
            assert_close(ours(X), stock(X), **CLOSE)
        for hook in hooks:
            hook.remove()


def test_a_block_trains_with_dropout_as_the_stock_one():
    stock = randomized(Block()).train()
    results = []
    for model in (patch(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(model(X).sin().sum(), [*model.parameters()]))
    assert_close(*results, atol=1e-4, rtol=1e-4)


STEPS = [
    lambda layers, a, b: layers[0](a),
    lambda layers, a, b: layers[1](a),
    lambda layers, a, b: layers[2](a),
    lambda layers, a, b: layers[3](a),
    lambda layers, a, b: layers[4](a),
    lambda layers, a, b: a + b,
    lambda layers, a, b: a * b,
    lambda layers, a, b: F.silu(a),
    lambda layers, a, b: F.gelu(a) * b,
    lambda layers, a, b: a.contiguous(),
    lambda layers, a, b: a.clone(),
]


class Doubles(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Drawn(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan
        kinds = nn.Linear(32, 32), nn.Linear(32, 32), nn.RMSNorm(32, 0.1), nn.LayerNorm(32)
        self.layers = nn.ModuleList([*kinds, Doubles()])
        for place, step in enumerate(STEPS):
            setattr(self, f"step{place}", step)

    def forward(self, x):
        values = (x,)
        for step, a, b in self.plan:
            a, b = values[-1 - a % len(values)], values[-1 - b % len(values)]
            values = (*values, getattr(self, f"step{step}")(self.layers, a, b))
        return values[-1], values[len(values) // 2]


near = st.sampled_from([0, 0, 0, 1, 1, 2, 3])


@seeded(120)
@given(st.lists(st.tuples(st.integers(0, len(STEPS) - 1), near, near), min_size=2, max_size=8))
def test_any_flow_of_steps_keeps_its_values(plan):
    stock = randomized(Drawn(tuple(plan)))
    ours = patch(copy.deepcopy(stock))
    with torch.no_grad():
        assert_close(ours(X.clone()), stock(X.clone()), atol=1e-3, rtol=1e-3)


class Inherits(nn.Linear):
    pass


class Respells(nn.Linear):
    def forward(self, x):
        out = x @ self.weight.t()
        return out if self.bias is None else out + self.bias


class Scales(nn.Linear):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


class Wide(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


@pytest.mark.parametrize(
    ("make", "op"),
    [
        *((functools.partial(kind, 32, 32), "linear") for kind in (Inherits, Respells, Scales)),
        (lambda: Wide(32), "layer_norm"),
    ],
)
def test_subclasses_of_torchs_layers(make, op):
    stock = randomized(nn.Sequential(make(), nn.ReLU()))
    ours = patch(copy.deepcopy(stock))
    for scale in (1, 3):
        stock[0].scale = ours[0].scale = scale
        with torch.no_grad(), counted() as calls:
            assert_close(ours(X), stock(X), **CLOSE)
        assert calls == {op: 1}


def test_describe_has_each_layer_that_computes_and_no_other():
    model = nn.Sequential(Block(), nn.Identity(), nn.Tanh(), Doubles()).eval()
    rows = dict(re.findall(r"(?m)^(\w+) +\d+ +(.*)$", describe(patch(model))))
    assert rows == {
        "Block": "fused_linear",
        "Norm": "layer_norm",
        "Attention": "flash_attention",
        "Linear": "linear",
        "Sequential": "fused_linear",
        "GELU": "the fused call of the layer that holds it",
        "Tanh": "left alone: we have no kernel for what it computes",
        "Doubles": "left alone: its code uses a tensor's mul_",
    }
    assert re.search("Dropout +1 +left alone", describe(model.train()))
