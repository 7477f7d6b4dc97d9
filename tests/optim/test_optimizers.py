"""The optimizers' values, against torch's unfused optimizers in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.optimizers.textbook import textbook_lamb as lamb_textbook
from kernel_loader.optim import FusedAdam, FusedAdamW, FusedLAMB, FusedSGD, clip_grad_norm_

TORCH = {FusedAdam: torch.optim.Adam, FusedAdamW: torch.optim.AdamW, FusedSGD: torch.optim.SGD}
VARIANTS = [
    # Where decay cancels a gradient, a tiny eps would make the step a matter of rounding.
    (FusedAdam, dict(weight_decay=0.1, eps=1e-3)),
    (FusedAdam, dict(amsgrad=True, maximize=True, betas=(0.5, 0.6))),
    (FusedAdamW, {}),
    (FusedSGD, {}),
    (FusedSGD, dict(momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True)),
    (FusedSGD, dict(momentum=0.9, nesterov=True)),
]
EVERY_KIND = [FusedAdam, FusedAdamW, FusedSGD, FusedLAMB]


def awkward_params():
    tensors = [
        torch.randn(4, 3).t(),
        torch.randn(3, 8)[:, ::2],
        torch.randn(2, 1, 100),
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(()),
        torch.randn(0, 2),
        torch.randn(38)[1:],
    ]
    return [Parameter(tensor) for tensor in tensors]


def exact_copies(params):
    return [Parameter(param.detach().double()) for param in params]


def give_grads(params, twins, skip=None):
    for position, (param, twin) in enumerate(zip(params, twins, strict=True)):
        param.grad = None if position == skip else torch.randn(param.shape).to(param.dtype)
        twin.grad = None if position == skip else param.grad.to(twin.dtype, copy=True)


def assert_follow(params, exact):
    assert_close([p.double() for p in params], exact, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_groups_schedule_and_missing_gradients(kind, options, backend):
    params = awkward_params()
    exact = exact_copies(params)
    optimizers = [
        make([{"params": p[:4]}, {"params": p[4:], "lr": 0.03}], lr=0.1, **options)
        for make, p in [(kind, params), (TORCH[kind], exact)]
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
    for step in range(6):
        give_grads(params, exact, skip=step)
        if step != 2:  # strides that differ from the parameter's only where the size is 1
            params[2].grad = params[2].grad.as_strided((2, 1, 100), (100, 1, 1))
        for stepper in (*optimizers, *schedules):
            stepper.step()
    assert_follow(params, exact)


def test_lamb_has_one_trust_ratio_for_each_tensor(backend):
    params = [*awkward_params(), Parameter(torch.randn(70_000) * 5), Parameter(torch.zeros(3))]
    exact = exact_copies(params)
    moments = [(torch.zeros_like(twin), torch.zeros_like(twin)) for twin in exact]
    options = dict(lr=0.1, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01)
    optimizer = FusedLAMB(params, lr=0.1)
    for step in (1, 2, 3):
        give_grads(params, exact)
        optimizer.step()
        for twin, pair in zip(exact, moments, strict=True):
            lamb_textbook(twin.detach(), twin.grad, *pair, step=step, **options)
    assert_follow(params, exact)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 16, 33, 65536, 65537]), min_size=1, max_size=5),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    variant=st.sampled_from(VARIANTS),
)
def test_masters_follow_float64(sizes, dtype, variant):
    torch.manual_seed(0)
    kind, options = variant
    params = [Parameter(torch.randn(size).to(dtype)) for size in sizes]
    exact = exact_copies(params)
    ours = kind(params, lr=1e-4, master_weights=True, **options)
    theirs = TORCH[kind](exact, lr=1e-4, **options)
    for _ in range(3):
        give_grads(params, exact)
        ours.step()
        theirs.step()
    masters = [ours.state[param]["master_param"] for param in params]
    assert_follow(masters, exact)
    assert_close(params, [master.to(dtype) for master in masters], rtol=0, atol=0)


def test_a_weight_changed_between_steps_overrules_its_master(backend):
    param = Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer, param.grad = FusedSGD([param], 2**-12, master_weights=True), torch.ones_like(param)
    optimizer.step()
    param.data[0] = 4
    optimizer.step()
    assert optimizer.state[param]["master_param"].tolist() == [4 - 2**-12, 1 - 2**-11]


def test_small_float16_gradients_do_not_underflow(backend):
    param = Parameter(torch.zeros(3, dtype=torch.float16))
    param.grad = torch.full_like(param, 1e-4)
    FusedAdam([param], lr=0.5).step()
    assert param.tolist() == [-0.5] * 3


def test_mixed_dtypes_and_shared_memory():
    shared = torch.zeros(200_000)
    tensors = [shared, shared, torch.zeros(3).double(), torch.zeros(3).bfloat16()]
    params = [Parameter(tensor) for tensor in tensors]
    for param in params:
        param.grad = torch.ones_like(param)
    torch.set_num_threads(3)
    FusedSGD(params, lr=1.0).step()
    assert [param.unique().tolist() for param in params] == [[-2], [-2], [-1], [-1]]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_closure_and_stale_graph(kind, backend):
    param = Parameter(torch.ones(3))
    optimizer, stale = kind([param], lr=torch.tensor(0.1)), param.square().sum()

    def closure():
        (loss := param.square().sum()).backward()
        return loss

    assert optimizer.step(closure) == 3
    assert (param < 1).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(unscale_first, backend):
    params = [Parameter(torch.randn(5))]
    exact, scaler = exact_copies(params), torch.amp.GradScaler("cpu")
    ours, theirs = FusedAdam(params, 0.1, eps=1.0), torch.optim.Adam(exact, 0.1, eps=1.0)
    for factor in (1.0, torch.inf, 2.0):
        ours.zero_grad()
        scaler.scale(params[0].sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        if factor != torch.inf:
            exact[0].grad = torch.full_like(exact[0], factor)
            theirs.step()
            assert params[0].grad.tolist() == exact[0].grad.tolist()  # no longer scaled
    assert_follow(params, exact)
    assert (ours.state[params[0]]["step"], scaler.get_scale()) == (2, 2**15)


def test_grad_scaler_with_float16_parameters():
    param, scaler = Parameter(torch.zeros(3).half()), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer = FusedSGD([param], lr=1.0, master_weights=True)
    scaler.scale(param.float().sum() * 2**-30).backward()
    scaler.step(optimizer)
    assert optimizer.state[param]["master_param"].tolist() == [-(2**-30)] * 3


def spoil_with_sparse(group):
    group["params"][0].grad = torch.ones(3).to_sparse()


def spoil_with_expanded(group):
    group["params"][0].data = torch.ones(1).expand(3)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("kind", "spoil", "error", "message"),
    [
        (kind, *refusal)
        for kinds, *refusal in [
            ([FusedAdam, FusedLAMB], spoil_with_sparse, TypeError, "grads is a sparse_coo tensor"),
            (EVERY_KIND, spoil_with_expanded, ValueError, r"params\[0\] is an expanded view"),
            (EVERY_KIND, lambda group: group.update(lr="1"), TypeError, "lr must be a number"),
            ([FusedLAMB], lambda group: group.update(lr=torch.nan), ValueError, "lr is nan"),
        ]
        for kind in kinds
    ],
)
def test_a_refused_step_changes_nothing(kind, steps_before, spoil, error, message):
    params = [Parameter(torch.ones(3)) for _ in range(2)]
    momentum = dict(momentum=0.9) if kind is FusedSGD else {}
    optimizer = kind([{"params": [param]} for param in params], **momentum)
    give_grads(params, exact_copies(params))
    for _ in range(steps_before):
        optimizer.step()
    spoil(optimizer.param_groups[1])
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (FusedAdam, dict(lr=-1), ValueError, "lr is -1.0"),
        (FusedAdamW, dict(betas=(0.9, 1)), ValueError, "betas is"),
        (FusedLAMB, dict(betas=0.9), TypeError, "betas must be a pair"),
        (FusedLAMB, dict(eps="1e-8"), TypeError, "eps must be a number"),
        (FusedSGD, dict(nesterov=True), ValueError, "nesterov needs a momentum"),
    ],
)
def test_bad_settings(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind([torch.ones(1)], **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(betas=(0.9, 1)), ValueError, "betas is"),
        (dict(eps="1e-8"), TypeError, "eps must be a number"),
        (dict(params=[torch.ones(1)] * 2), ValueError, "the same parameter twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_group_of_lamb(change, error, message):
    optimizer = FusedLAMB([torch.ones(1)])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [torch.ones(1)], **change})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(grads=torch.ones(4)), ValueError, r"grads\[0\] has shape \(4,\)"),
        (dict(grads=[torch.ones(3)] * 2), ValueError, "grads has 2 tensors, but params has 1"),
        (dict(grads=torch.ones(3).double()), TypeError, "grads has dtype float64"),
        (dict(grads=[torch.ones(3), torch.ones(3).half()]), TypeError, "grads mixes"),
        (dict(grads=[]), ValueError, "grads is empty"),
        (dict(masters=torch.ones(3)), TypeError, "masters is only for bfloat16"),
        (dict(momentum=0.9), ValueError, "momentum_buffers must be given"),
        (dict(grad_scale=0), ValueError, "grad_scale is 0.0"),
    ],
)
def test_bad_input_to_a_step_op(change, error, message):
    arguments = dict(params=torch.ones(3), grads=torch.ones(3), lr=0.1) | change
    with pytest.raises(error, match=message):
        KernelLoader().load("sgd_step")(**arguments)


@pytest.mark.parametrize("max_norm", [0.5, 1e4])
@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
def test_clipping(max_norm, norm_type):
    params = [param for param in awkward_params() if param.numel()]
    params += [Parameter(torch.ones(70_000)), Parameter(torch.ones(3).double())]
    exact = exact_copies(params)
    give_grads(params, exact, skip=1)
    total = clip_grad_norm_(iter(params), max_norm, norm_type)
    want = torch.nn.utils.clip_grad_norm_(exact, max_norm, norm_type)
    assert_close(total, want, rtol=2e-7, atol=0)
    assert_close([p.grad for p in params], [p.grad for p in exact], check_dtype=False)


def test_clipping_edges(backend):
    param = Parameter(torch.ones(400).half())
    assert clip_grad_norm_(param, 1.0) == 0
    param.grad = torch.full_like(param, 2**14)  # the norm is past float16
    assert clip_grad_norm_(param, 20.0) == 20 * 2**14
    assert param.grad.unique().tolist() == [1]
    param.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite norm"):
        clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad[1] == 1
    with pytest.raises(TypeError, match="max_norm must be a number"):
        clip_grad_norm_(param, None)
