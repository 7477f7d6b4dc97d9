"""A pass that is not replayed must ask no more of a GPU's host than the stock one does."""

import pytest
import torch

from kernel_loader import KernelLoader, patch
from kernel_loader._dispatch import ops
from kernel_loader.nn._torch_serves import LEAST_TO_TRAIN
from tests.extensions.ops.attention.gpus import torch_cuda_stand_in
from tests.extensions.shared.triton.host_cost import (
    PASSES,
    cost_of,
    hollow_gpu,
    made,
    python_calls,
)
from tests.support.patching import tiny

pytestmark = pytest.mark.slow
CALLS_IN_AN_OPERATOR = 10  # of Python functions, at the least


@pytest.fixture
def gpu(monkeypatch):
    with torch_cuda_stand_in.installed(monkeypatch):
        yield hollow_gpu(monkeypatch)
    ops.forget()


def host_time(cost):
    return CALLS_IN_AN_OPERATOR * (cost.launches + cost.operators) + cost.python_calls


@pytest.mark.parametrize("name", PASSES)
def test_a_patched_pass_costs_no_more_than_a_stock_one(gpu, name):
    """BERT's layers have one kernel for each step already, so it can only come close."""
    stock, patched = (cost_of(gpu, made(name, is_patched)) for is_patched in (False, True))
    assert patched.launches <= stock.launches and patched.waits <= stock.waits
    assert host_time(patched) <= host_time(stock) * (1.1 if "BERT" in name else 1)


@pytest.mark.parametrize(("op", "most"), [("silu_and_mul", 10), ("flash_attention", 9)])
def test_a_repeated_op_takes_few_calls(gpu, op, most):
    kernel = KernelLoader().load(op)
    args = torch.zeros(2 if op == "silu_and_mul" else 3, 1, 4, 2, 32, dtype=torch.bfloat16).unbind()
    for _ in range(3):
        kernel(*args)
    assert python_calls(lambda: kernel(*args)).total() <= most


@pytest.mark.parametrize("is_large", [False, True])
def test_training_fuses_a_gate_only_where_that_pays(gpu, is_large):
    mlp = patch(tiny(hidden_size=4, intermediate_size=4096)).model.layers[0].mlp
    mlp(torch.zeros(LEAST_TO_TRAIN // 4096 - (not is_large), 4))
    assert [start.kernel.name for start in gpu.starts] == ["gated"] * is_large
