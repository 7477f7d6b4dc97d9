"""Choosing among a loader's extensions; `CPUAdamLoader` and `LayerNormLoader` against float64."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from kernel_loader import _Extension
from kernel_loader.compat import colossalai
from kernel_loader.compat.colossalai import CPUAdamLoader, LayerNormLoader
from tests.support.dropins import assert_near

SETTINGS = (0.01, 0.8, 0.95, 1e-6, 0.1)  # lr, betas, eps and weight decay


@pytest.mark.parametrize(
    ("loader", "name", "function"),
    [
        ("CPUAdamLoader", "cpu_adam_x86", "CPUAdamOptimizer"),
        ("CPUAdamLoader", "cpu_adam_arm", "CPUAdamOptimizer"),
        ("LayerNormLoader", "layernorm_cuda", "forward_affine"),
        ("FusedOptimizerLoader", "fused_optim_cuda", "multi_tensor_adam"),
        ("MoeLoader", "moe_cuda", "cumsum_sub_one"),
        ("ScaledMaskedSoftmaxLoader", "scaled_masked_softmax_cuda", "get_batch_per_block"),
        (
            "ScaledUpperTriangleMaskedSoftmaxLoader",
            "scaled_upper_triangle_masked_softmax_cuda",
            "backward",
        ),
        ("InferenceOpsLoader", "inference_ops_cuda", "convert_fp8"),
    ],
)
def test_colossalais_names_give_the_adapter_until_an_extension_takes_them(
    monkeypatch, loader, name, function
):
    loader = getattr(colossalai, loader)
    assert isinstance(loader(), colossalai.KernelLoader)
    assert type(loader().load(name)) is type(loader().load())
    assert callable(getattr(pickle.loads(pickle.dumps(loader().load(name))), function))

    monkeypatch.setattr(loader, "REGISTRY", list(loader.REGISTRY))
    loader.register_extension(type("Mine", (_Extension,), {"name": name, "load": lambda _: max}))
    assert loader().load(name) is loader().load() is max


def test_a_loader_chooses_adams_backend(served):
    adam = CPUAdamLoader(disable="*_cpu").load().CPUAdamOptimizer(*SETTINGS, True)
    adam.step(1, *SETTINGS, True, *torch.rand(4, 3), -1)
    assert served.names == {"adam_step_reference"}


def test_what_earlier_releases_pickled_still_opens():
    module = b"ckernel_loader.compat.colossalai._other_loaders\n"
    forward_affine = pickle.loads(module + b"forward_affine\n.")
    assert forward_affine(torch.ones(1, 2), [2], *torch.ones(2, 2), 1e-5)[0].tolist() == [[1, 1]]

    adam = pickle.loads(b"\x80\x02" + module + b"CPUAdamOptimizer\n)\x81}Vadamw_mode\n\x88sb.")
    param = torch.ones(1)
    adam.step(1, *SETTINGS, True, param, *torch.zeros(3, 1), -1)
    assert param.item() == pytest.approx(1 - 0.01 * 0.1)


@pytest.mark.parametrize("adamw_mode", [False, True])
@pytest.mark.parametrize("loss_scale", [-1, 8.0])
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.float16])
def test_adam_follows_torch(served, adamw_mode, loss_scale, grad_dtype):
    adam = CPUAdamLoader().load().CPUAdamOptimizer(*SETTINGS, adamw_mode)
    param = torch.randn(7, 5).t()
    moments, exact = torch.zeros(2, 5, 7), param.double()
    kind = torch.optim.AdamW if adamw_mode else torch.optim.Adam
    theirs = kind([exact], SETTINGS[0], SETTINGS[1:3], *SETTINGS[3:], foreach=False)
    for step in (1, 2, 3):
        grad = torch.randn(5, 7).to(grad_dtype)
        adam.step(step, *SETTINGS, True, param, grad, *moments, loss_scale)
        exact.grad = grad.double() / abs(loss_scale)
        theirs.step()
    assert served.names == {"adam_step_cpu"}
    assert_near(param, exact, 1e-6)
    assert_near(moments[1], theirs.state[exact]["exp_avg_sq"], 1e-6)


def test_adam_without_bias_correction_on_a_flat_gradient():
    adam = CPUAdamLoader().load().CPUAdamOptimizer(*SETTINGS, True)
    param, grad = torch.zeros(2, 3), torch.randn(6)
    adam.step(1, *SETTINGS, False, param, grad, *torch.zeros(2, 2, 3), -1)
    assert_near(param.flatten(), -0.01 * 0.2 * grad / (0.05**0.5 * grad.abs() + 1e-6))


@pytest.mark.parametrize("shape", [(6,), (4, 6)])
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "tolerance"),
    [
        (torch.float32, torch.float32, 2e-5),
        (torch.bfloat16, torch.bfloat16, 2**-7),
        (torch.float32, torch.float16, 2**-10),
    ],
)
def test_layer_norm(served, shape, x_dtype, dtype, tolerance):
    module = LayerNormLoader().load()
    x, grad = (torch.randn(3, 4, 6) + 5).to(x_dtype), torch.randn(3, 4, 6).to(dtype)
    weight, bias = torch.randn(2, *shape).to(dtype)
    out, mean, invvar = module.forward_affine(x, shape, weight, bias, 1e-3)
    with torch.no_grad():  # as in an autograd.Function
        gradients = module.backward_affine(grad, mean, invvar, x, shape, weight, bias, 1e-3)

    exact = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    want = F.layer_norm(exact[0], shape, *exact[1:], 1e-3)
    rows = exact[0].view(-1, weight.numel())
    assert served.names == {"layer_norm_cpu"}
    assert [t.dtype for t in (out, *gradients)] == [dtype, x_dtype, dtype, dtype]
    assert mean.dtype == invvar.dtype == torch.float32
    assert_near(out, want, tolerance)
    assert_near(mean, rows.mean(1))
    assert_near(invvar, (rows.var(1, correction=0) + 1e-3).rsqrt())
    for got, wanted in zip(gradients, torch.autograd.grad(want, exact, grad.double()), strict=True):
        assert_near(got, wanted, tolerance)


def test_layer_norm_checks_the_shape():
    with pytest.raises(ValueError, match=r"normalized_shape is \(4,\), but x has \(6,\)"):
        LayerNormLoader().load().forward_affine(torch.ones(2, 6), [4], *torch.ones(2, 4), 1e-5)
