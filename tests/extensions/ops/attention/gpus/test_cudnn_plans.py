"""cuDNN stalls for each new shape, so only shapes that repeat may reach it."""

import functools
import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from kernel_loader.extensions.ops.attention.adapters.torch_cuda import (
    cudnn_choice,
    cudnn_plans,
    cudnn_trial,
)
from kernel_loader.extensions.ops.attention.samples.cases import attention_case, padding_mask
from tests.extensions.ops.attention.gpus.pretend import (
    TORCH_CUDA,
    check,
    deterministic_mode,
    load,
    needs_cudnn,
    pretend,
)
from tests.support.machines import A100, machine

pytestmark = needs_cudnn

LAYERS = 4


@pytest.fixture
def calls(monkeypatch, torch_kernels):
    """With no trial among them."""
    monkeypatch.setattr(cudnn_trial, "passes", lambda *_: True)
    return torch_kernels.calls


def layers(queries, keys, wrap=None, requires_grad=False, **options):
    x = torch.ones(1, queries, 1, 8, dtype=torch.float16, requires_grad=requires_grad)
    k = torch.ones(1, keys, 1, 8, dtype=torch.float16)
    attend = functools.partial(load(TORCH_CUDA), **options)
    for _ in range(LAYERS):
        x = wrap(attend, x, k, k) if wrap else attend(x, k, k)
    return x


def test_a_shape_moves_to_cudnn_once_it_repeats(calls):
    layers(20, 20, causal=True)
    assert calls == ["flash", "flash", "cudnn", "cudnn"]


def test_decoding_never_plans(calls):
    with torch.no_grad():
        layers(300, 300, causal=True)
        calls.clear()
        for keys in range(301, 330):
            layers(1, keys, causal=True)
    assert set(calls) == {"flash"}


def test_decoding_over_a_static_cache_plans_once(calls, torch_kernels):
    with torch.no_grad():
        for length in range(5, 9):
            layers(1, 304, attn_mask=torch.arange(304) < length)
    assert calls[2:] == ["cudnn"] * 14 and len(torch_kernels.plans) == 1


def test_batches_of_changing_length_soon_stop_planning(calls, torch_kernels):
    for length in range(20, 50):
        layers(length, length, requires_grad=True).sum().backward()
    assert len(torch_kernels.plans) == cudnn_plans._FREE_PLANS
    layers(60, 60, causal=True)  # another family
    assert calls[-1] == "cudnn"


def test_a_shape_earns_its_plan_when_the_free_ones_are_spent(monkeypatch, calls):
    monkeypatch.setattr(cudnn_choice, "_LEAST_SAVED", 0.011)
    monkeypatch.setattr(cudnn_plans, "_FREE_PLANS", 0)
    layers(20, 20), layers(20, 20)
    assert calls == ["flash"] * 6 + ["cudnn"] * 2


def test_the_record_of_shapes_is_bounded():
    plans = cudnn_plans.Plans()
    assert not any(plans.is_due(keys, "decode", 1e-5, False) for keys in range(10_000))
    assert len(plans._own.calls) <= cudnn_plans._MOST_WAITING


@pytest.fixture
def plans_pay_soon(monkeypatch):
    monkeypatch.setattr(cudnn_choice, "_LEAST_SAVED", 0.07 / (2.5 * LAYERS))


def test_growing_keys_never_earn_a_plan(calls, plans_pay_soon):
    with torch.no_grad():
        for _ in range(4):
            layers(299, 299, causal=True)
            for keys in range(300, 320):
                calls.clear()
                layers(1, keys)
                assert "cudnn" not in calls


def test_shapes_that_come_in_turn_do_not_stall_together(calls, torch_kernels, plans_pay_soon):
    stalls = []
    for _ in range(7):
        before = len(torch_kernels.plans)
        for length in range(20, 30):
            layers(length, length)
        stalls.append(len(torch_kernels.plans) - before)
    assert stalls[0] == cudnn_plans._FREE_PLANS and max(stalls[1:]) == 1


def on_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_a_thread_for_each_request_does_not_stall_each_time(calls, torch_kernels):
    layers(20, 20)
    on_a_thread(lambda: layers(20, 20, lambda attend, *x: x[0] if calls[4:] else attend(*x)))
    assert calls[3:] == ["cudnn", "flash"]
    for _ in range(8):
        on_a_thread(lambda: layers(20, 20))
    assert len(torch_kernels.plans) == cudnn_plans._FREE_PLANS and len(calls) == 5 + 8 * LAYERS


def test_a_thread_that_stays_earns_its_own_plan(monkeypatch, calls, plans_pay_soon):
    monkeypatch.setattr(cudnn_plans, "_FREE_PLANS", 0)
    for _ in range(2):
        calls.clear()
        on_a_thread(lambda: [layers(20, 20) for _ in range(3)])
        assert (calls[0], calls[-1]) == ("flash", "cudnn")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_recomputation_meets_the_kernel_of_its_forward_pass(
    monkeypatch, calls, plans_pay_soon, reentrant, depth
):
    def wrap(attend, *inputs, depth=depth):
        inner = functools.partial(wrap, attend, depth=depth - 1) if depth > 1 else attend
        return checkpoint(lambda *inputs: inner(*inputs).sin(), *inputs, use_reentrant=reentrant)

    monkeypatch.setattr(cudnn_plans, "_FREE_IF_RECOMPUTED", 1)
    for length, expected in ((20, "cudnn"), (24, "flash")):
        calls.clear()
        first, second = (layers(length, length, wrap, True).sum() for _ in range(2))
        on_a_thread(second.backward)  # as on a GPU
        (first + layers(length, length, wrap, True).sum()).backward()
        assert calls == [expected] * 3 * (depth + 1) * LAYERS


@pytest.mark.parametrize(
    "mode", [deterministic_mode, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)]
)
def test_a_planned_shape_still_follows_torchs_settings(calls, mode):
    layers(20, 20)
    calls.clear()
    with mode():
        layers(20, 20)
    layers(20, 20)
    assert calls == ["flash"] * LAYERS + ["cudnn"] * LAYERS


def test_nothing_is_planned_in_a_capture(monkeypatch, calls):
    monkeypatch.setattr(cudnn_choice, "is_capturing", lambda device: True)
    layers(20, 20)
    assert set(calls) == {"flash"}


def test_nothing_is_planned_where_torch_would_not(monkeypatch, calls, torch_kernels):
    layers(2, 20), layers(20, 30, causal=True)
    layers(20, 64, attn_mask=torch.ones(64, dtype=torch.bool), requires_grad=True)
    torch_kernels.prefers_cudnn = False
    layers(20, 20)
    torch_kernels.prefers_cudnn = True
    pretend(monkeypatch, machine(A100))
    layers(20, 20)
    assert len(calls) == 5 * LAYERS and "cudnn" not in calls


def test_a_cudnn_that_spoils_empty_rows_gets_no_masks(torch_kernels):
    torch_kernels.cudnn_empty_row = torch.nan
    for options, expected in (({"attn_mask": padding_mask(20, 9, 0)}, "efficient"), ({}, "cudnn")):
        for _ in range(4):
            check(TORCH_CUDA, attention_case("rows", 2, 20, 20, (2, 2), 8, **options), "float16")
        assert torch_kernels.calls[-1] == expected


@pytest.mark.slow
def test_a_graph_of_changing_shapes_never_plans(calls):
    torch._dynamo.reset()
    compiled = torch.compile(load(TORCH_CUDA), backend="aot_eager", fullgraph=True)
    for length in range(20, 32):
        x = torch.ones(1, length, 2, 8, dtype=torch.float16)
        compiled(x, x + 1, x + 2, causal=True)
    assert calls == ["cudnn"] + ["flash"] * 11
