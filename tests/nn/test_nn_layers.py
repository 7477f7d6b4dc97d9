"""`kernel_loader.nn` beside the layers of torch that it stands in for."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import nn
from kernel_loader._dispatch.ops import kernel

LAYERS = [
    ("Linear", (20, 7), {}, "linear"),
    ("Linear", (20, 7), {"bias": False}, "linear"),
    ("LayerNorm", (20,), {"eps": 0.1}, "layer_norm"),
    ("LayerNorm", (20,), {"bias": False}, "layer_norm"),
    ("LayerNorm", ((3, 20),), {}, "layer_norm"),
    ("LayerNorm", (20,), {"elementwise_affine": False}, "layer_norm"),
    ("RMSNorm", (20,), {"eps": 0.1}, "rms_norm"),
    ("RMSNorm", ((3, 20),), {}, "rms_norm"),
    ("RMSNorm", (20,), {"elementwise_affine": False}, "rms_norm"),
]


def both(name, *args, **options):
    torch.manual_seed(0)
    theirs, ours = getattr(torch.nn, name)(*args, **options), getattr(nn, name)(*args, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return theirs, ours


def results(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    seed = torch.arange(out.numel()).sin().view_as(out).to(out.dtype)
    return out, *torch.autograd.grad(out, (x, *layer.parameters()), seed)


@pytest.mark.parametrize(("name", "args", "options", "op"), LAYERS)
def test_layers_match_torch_in_float64(name, args, options, op):
    theirs, ours = both(name, *args, **options)
    x = torch.randn(2, 3, 20)
    with torch.profiler.profile() as profile:
        got = results(pickle.loads(pickle.dumps(copy.deepcopy(ours))), x)
    assert_close(got, [value.float() for value in results(theirs.double(), x.double())])
    assert op == "linear" or f"kernel_loader::{op}" in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_rms_norm_has_torchs_default_eps(dtype):
    theirs, ours = both("RMSNorm", 20, dtype=dtype)
    x = torch.randn(3, 20, dtype=dtype) * min(torch.finfo(dtype).eps, 1e-7) ** 0.5
    assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_half_input_meets_float32_weights_under_autocast(norm):
    model = torch.nn.Sequential(nn.Linear(4, 4), norm(4))
    with torch.autocast("cpu", torch.bfloat16):
        out = model(torch.randn(3, 4))
    out.square().sum().backward()
    assert out.dtype == norm.__base__(4)(torch.ones(3, 4, dtype=torch.bfloat16)).dtype
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_wrong_shape_is_refused_even_without_parameters(norm):
    with pytest.raises(ValueError, match=r"shape \(2, 4, 3\); it must end in \(3, 4\)"):
        norm((3, 4), elementwise_affine=False)(torch.ones(2, 4, 3))


@pytest.mark.parametrize("name", ["Linear", "LayerNorm"])
def test_nested_inputs_and_fx_tracing_reach_torch(name):
    theirs, ours = both(name, *((4, 4) if name == "Linear" else (4,)))
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    assert_close(ours(x).values(), theirs(x).values())
    assert_close(torch.fx.symbolic_trace(ours)(x.values()), theirs(x.values()))


def test_a_plan_from_a_direct_call_does_not_widen_what_a_layer_takes():
    layer, x = nn.LayerNorm(4, dtype=torch.bfloat16), torch.randn(3, 4)
    for _ in range(3):
        kernel("layer_norm")(x, layer.weight, layer.bias, layer.eps)
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"mixed dtype|expected scalar type"):
            layer(x)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_plan_holds_only_for_layers_of_its_shape(name):
    x = torch.randn(3, 4)
    for shape in (4, (3, 4), 4):
        theirs, ours = both(name, shape, elementwise_affine=False)
        for _ in range(3):
            assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match="must end in"):
        getattr(nn, name)(5, elementwise_affine=False)(x)


@pytest.mark.parametrize(("name", "args", "options", "op"), LAYERS)
def test_a_planned_layer_follows_its_parameters_and_modes(name, args, options, op):
    theirs, ours = both(name, *args, **options)
    x = torch.randn(2, 3, 20)
    for dtype in (torch.float32, torch.float64, torch.float32):
        for _ in range(3):
            with torch.no_grad():
                assert_close(ours.to(dtype)(x.to(dtype)), theirs.to(dtype)(x.to(dtype)))
        for _ in range(3):
            assert_close(results(ours, x.to(dtype)), results(theirs, x.to(dtype)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(x), theirs(x))
