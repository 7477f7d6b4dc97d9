"""`FusedOptimizerLoader`, against float64."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_loader.compat.colossalai import FusedOptimizerLoader
from tests.support.drawn import seeded
from tests.support.dropins import assert_near
from tests.support.operators import Operators

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
UNITS = {F32: 2**-20, F16: 2**-10, BF16: 2**-7}
SHAPES = [(5, 7), (33,), (), (0,)]
CHUNK = 2048 * 32
LR, BETAS, EPS = 0.1, (0.8, 0.95), 1e-3
MIXES = [(F32, F32), (F32, F16), (F32, BF16), (F16, F32), (F16, F16), (BF16, F32), (BF16, BF16)]

fused = FusedOptimizerLoader().load()


def flag(value=0):
    return torch.tensor([value], dtype=torch.int32)


def tensor_lists(count=4, dtype=F32, grad_dtype=None):
    """Gradients, parameters, then state. A fourth list is positive."""
    dtypes = [grad_dtype or dtype, dtype, dtype, dtype][:count]
    makers = (torch.randn, torch.randn, torch.randn, torch.rand)
    return [[make(s).to(d) for s in SHAPES] for make, d in zip(makers, dtypes, strict=False)]


def in_float64(lists):
    return [[tensor.to(torch.float64, copy=True) for tensor in tensors] for tensors in lists]


def assert_lists_near(lists, exact):
    for tensors, wanted in zip(lists, exact, strict=True):
        got, want = (torch.cat([x.flatten() for x in side]) for side in (tensors, wanted))
        assert_near(got, want, UNITS[got.dtype])


def adam_direction(slope, mean, square, corrects, share=1 - BETAS[0]):
    """At step 3."""
    mean.copy_(BETAS[0] * mean + share * slope)
    square.copy_(BETAS[1] * square + (1 - BETAS[1]) * slope**2)
    first, second = (1 - beta**3 if corrects else 1 for beta in BETAS)
    return (mean / first) / ((square / second).sqrt() + EPS)


def adam(lists, noop_flag=None, *, mode=1, corrects=1, decay=0.0, div_scale=-1, beta1=BETAS[0]):
    settings = (LR, beta1, BETAS[1], EPS, 3, mode, corrects, decay, div_scale)
    fused.multi_tensor_adam(CHUNK, flag() if noop_flag is None else noop_flag, lists, *settings)


def lamb(lists, noop_flag, norm, *, corrects=1, decay=0.1, averages=1, mode=1, nvlamb=None):
    settings = (LR, *BETAS, EPS, 3, corrects, decay, averages, mode)
    fused.multi_tensor_lamb(CHUNK, noop_flag, lists, *settings, torch.tensor([norm]), 2.0, nvlamb)


@pytest.fixture(params=["*_cpu", "*_reference"])
def backends(request, monkeypatch):
    """The references are what serves most other devices."""
    monkeypatch.setenv("KERNEL_LOADER_PREFER", request.param)


@pytest.mark.parametrize(("dtype", "grad_dtype"), MIXES)
@pytest.mark.parametrize(
    ("mode", "corrects", "div_scale"), [(0, 1, -1), (1, 1, torch.tensor([8.0])), (1, 0, 0)]
)
def test_adam(served, dtype, grad_dtype, mode, corrects, div_scale):
    lists = tensor_lists(4, dtype, grad_dtype)
    exact = in_float64(lists)
    adam(lists, flag(1), mode=mode, corrects=corrects, decay=0.2, div_scale=div_scale)
    for grad, param, *moments in zip(*exact, strict=True):
        slope = grad / max(float(div_scale), 1) + (1 - mode) * 0.2 * param
        param -= LR * (adam_direction(slope, *moments, corrects) + mode * 0.2 * param)
    assert served.names == {"adam_step_cpu"}
    assert_lists_near(lists, exact)


def test_lists_may_mix_dtypes_and_flat_tensors_with_shaped_ones():
    parts = tensor_lists(4, F32), tensor_lists(4, BF16)
    lists = [
        [tensor.clone() for tensor in wide + narrow] for wide, narrow in zip(*parts, strict=True)
    ]
    lists[0] = [grad.flatten() for grad in lists[0]]
    adam(lists)
    for part in parts:
        adam(part)
    assert all(map(torch.equal, lists[1], parts[0][1] + parts[1][1]))


@seeded(40)
@given(
    st.sampled_from([(F32, F32), (F32, F16), (F16, F16), (BF16, BF16)]),
    st.tuples(*(st.sampled_from([value, 0.0]) for value in (0.2, 0.9, 0.3))),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([1.0, 1.0, 0.25, 0.0, -2.0]),
)
def test_sgd(backends, dtypes, numbers, switches, scale):
    (decay, momentum, dampening), (nesterov, first_run, late) = numbers, switches
    lists = tensor_lists(3, *dtypes)
    exact = in_float64(lists)
    fused.multi_tensor_sgd(CHUNK, flag(1), lists, *numbers, LR, *switches, scale)
    assert_lists_near(lists, exact)

    fused.multi_tensor_sgd(CHUNK, flag(), lists, *numbers, LR, *switches, scale)
    for grad, param, buffer in zip(*exact, strict=True):
        move = scale * grad + (not late) * decay * param
        if momentum:
            buffer.copy_(move if first_run else momentum * buffer + (1 - dampening) * move)
            move = move + momentum * buffer if nesterov else buffer
        param -= LR * (move + late * decay * param)
    assert_lists_near(lists, exact)


def test_sgd_follows_torch_from_buffers_that_hold_anything(served):
    grads, params, buffers = lists = tensor_lists(3)
    torch._foreach_add_(buffers, torch.nan)
    (exact,) = in_float64([params])
    theirs = torch.optim.SGD(exact, LR, momentum=0.9, dampening=0.3, weight_decay=0.2)
    for param, grad in zip(exact, grads, strict=True):
        param.grad = grad.double()
    for step in range(3):
        fused.multi_tensor_sgd(CHUNK, flag(), lists, 0.2, 0.9, 0.3, LR, False, not step, False, 1)
        theirs.step()
    assert served.names == {"sgd_step_cpu"}
    assert_lists_near([params], [exact])


@seeded(30)
@given(
    st.sampled_from([F32, F16]),
    st.sampled_from([0.5, 8.0]),
    st.sampled_from([0.2, 0.0]),
    st.tuples(*[st.sampled_from([1, 0])] * 4),
)
def test_lamb(backends, dtype, norm, decay, switches):
    corrects, averages, mode, nvlamb = switches
    lists, noop_flag = tensor_lists(4, dtype), flag()
    lists[1][1].zero_()  # which has no trust ratio
    exact = in_float64(lists)
    options = dict(corrects=corrects, averages=averages, mode=mode, nvlamb=bool(nvlamb))
    lamb(lists, noop_flag, norm, decay=decay, **options)
    for grad, param, *moments in zip(*exact, strict=True):
        slope = grad / max(norm / 2.0, 1) + (1 - mode) * decay * param
        move = adam_direction(slope, *moments, corrects, 1 - averages * BETAS[0])
        move = move + mode * decay * param
        trusts = (nvlamb or decay) and param.norm() > 0
        param -= LR * move * (param.norm() / move.norm() if trusts else 1)
    assert_lists_near(lists, exact)
    assert noop_flag == 0


@pytest.mark.parametrize("norm", [1.0, torch.inf, torch.nan])
def test_lamb_flags_an_overflow(served, norm):
    lists, noop_flag = tensor_lists(), flag()
    lists[0][0][0, 0] = torch.inf
    lamb(lists, noop_flag, norm)
    assert served.names == {"lamb_step_cpu", "grad_norm_cpu"}
    assert noop_flag == 1


@pytest.mark.parametrize("per_tensor", [None, False, True])
def test_l2norm(served, per_tensor):
    tensors, noop_flag = (
        [*tensor_lists(1)[0], torch.full((9,), 6e4, dtype=F16), torch.ones(3)],
        flag(),
    )
    total, each = fused.multi_tensor_l2norm(CHUNK, noop_flag, [tensors], per_tensor)
    norms = torch.stack([tensor.double().norm() for tensor in tensors])
    assert served.names == {"grad_norm_cpu"} and noop_flag == 0
    torch.testing.assert_close(total, norms.norm().view(1).float())
    torch.testing.assert_close(each, norms[: len(norms) if per_tensor else 0].float())

    tensors[1][3] = torch.nan
    assert fused.multi_tensor_l2norm(CHUNK, noop_flag, [tensors], per_tensor)[0].isnan()
    assert noop_flag == 1


@pytest.mark.parametrize(("dtype", "out_dtype"), MIXES)
def test_scale(dtype, out_dtype):
    inputs, outputs = tensor_lists(2, out_dtype, dtype)
    exact, noop_flag = in_float64([inputs, inputs]), flag()
    torch._foreach_mul_(exact[1], 0.3)
    fused.multi_tensor_scale(CHUNK, noop_flag, [inputs, outputs], torch.tensor(0.3))
    assert_lists_near([inputs, outputs], exact)
    fused.multi_tensor_scale(CHUNK, noop_flag, [inputs, [x.detach() for x in inputs]], 0.3)
    assert_lists_near([inputs], exact[1:])
    assert noop_flag == 0

    inputs[1][3] = torch.inf
    fused.multi_tensor_scale(CHUNK, noop_flag, [inputs, outputs], 0.3)
    assert noop_flag == 1 and outputs[1][3] == torch.inf


def test_scale_keeps_to_a_view():
    whole = torch.ones(3, 4)
    fused.multi_tensor_scale(CHUNK, flag(), [[whole[:, ::2]], [whole[:, ::2]]], 2.0)
    assert whole.tolist() == [[2, 1, 2, 1]] * 3


def test_scaling_comes_before_narrowing():
    out, noop_flag = torch.empty(1, dtype=F16), flag()
    fused.multi_tensor_scale(CHUNK, noop_flag, [[torch.tensor([2.0**20])], [out]], 2.0**-10)
    assert out == 2**10 and noop_flag == 0


def test_nothing_waits_for_an_accelerator():
    lists = [[x.to("meta") for x in tensors] for tensors in tensor_lists()]
    noop_flag = flag().to("meta")
    with Operators() as seen:
        norm, each = fused.multi_tensor_l2norm(CHUNK, noop_flag, lists[:1], True)
        fused.multi_tensor_sgd(CHUNK, noop_flag, lists[:3], 0, 0.9, 0, LR, False, False, False, 1)
        for mode in (0, 1):
            settings = (LR, *BETAS, EPS, 3, 1, 0.1, 1, mode, norm, 1.0)
            fused.multi_tensor_lamb(CHUNK, noop_flag, lists, *settings)
    assert each.shape == (len(SHAPES),) and seen.names and not seen.host_reads


def test_a_loader_chooses_the_backends_of_a_module_that_pickles(served):
    module = FusedOptimizerLoader(disable="*_cpu").load("fused_optim_cuda")
    for _ in range(2):
        module.multi_tensor_l2norm(CHUNK, flag(), tensor_lists(1))
        module = pickle.loads(pickle.dumps(module))
    assert [call.extension for call in served] == ["grad_norm_reference"] * 2


@pytest.mark.parametrize(
    ("last", "options", "error", "words"),
    [
        ({2: torch.ones(4)}, {}, ValueError, r"exp_avgs\[4\] does not fit"),
        ({2: torch.ones(1).expand(3)}, {}, ValueError, "exp_avgs is an expanded view"),
        ({3: torch.ones(3).half()}, {}, TypeError, "exp_avg_sqs has dtype float16"),
        ({1: torch.ones(3).int()}, {}, TypeError, "params has dtype int32"),
        ({0: None}, {}, TypeError, "grads in tensor_lists must be a list of tensors"),
        ({0: torch.ones(3, device="meta")}, {}, ValueError, "grads is on meta"),
        ({}, {"mode": 2}, ValueError, "mode is 2"),
        ({}, {"beta1": 1.0}, ValueError, "beta1 and beta2 are"),
        ({}, {"decay": torch.nan}, ValueError, "weight_decay is nan"),
        ({}, {"noop_flag": torch.zeros(1)}, TypeError, "noop_flag has dtype"),
    ],
)
def test_a_bad_call_changes_nothing(last, options, error, words):
    lists = tensor_lists(4, BF16)
    before = [param.clone() for param in lists[1]]
    for role, tensors in enumerate(lists):
        tensors.append(last.get(role, torch.ones(3)))
    with pytest.raises(error, match=words):
        adam(lists, **options)
    assert all(map(torch.equal, before, lists[1]))


def test_the_lists_are_counted():
    with pytest.raises(ValueError, match="these lists: grads, params, exp_avgs, exp_avg_sqs"):
        adam(tensor_lists(3))
    with pytest.raises(ValueError, match="0 exp_avg_sqs, but 4 grads"):
        adam([*tensor_lists(3), []])
