"""The xformers adapter, against a stand-in."""

import sys

import pytest
import torch
from hypothesis import given

from kernel_loader import NoKernelError
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.adapters import pieces
from tests.extensions.ops.attention.gpus import xformers_stand_in
from tests.extensions.ops.attention.gpus.gpu_cases import ADAPTER_CASES, examples, random_cases
from tests.extensions.ops.attention.gpus.pretend import (
    XFORMERS,
    case_named,
    check,
    check_if_served,
    load,
    pretend,
)
from tests.support.machines import A100, machine

MACHINE = machine(A100, packages={"xformers": "0.0.33"})


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    pretend(monkeypatch, MACHINE)
    return xformers_stand_in.install(monkeypatch)


def test_heads_past_the_kernels_offsets_go_in_pieces(monkeypatch, calls):
    monkeypatch.setattr(pieces, "OFFSETS", 12_000)
    check(XFORMERS, case_named("grouped"), "float32")
    assert len(calls) == 6


@pytest.mark.parametrize("case", ADAPTER_CASES, ids=str)
def test_matches_float64_or_refuses(case):
    given = case.arguments("float16")
    beyond = given.keys() & {"attn_mask", "softcap", "alibi_slopes", "sinks", "return_lse"}
    beyond = beyond or (
        max(filter(None, given.get("window", [])), default=0) and "causal" not in given
    )
    assert check_if_served(XFORMERS, case, "float16") == (not beyond)


@examples(40)
@given(random_cases(12, causal_windows=True))
def test_random_calls_match_float64(case):
    assert check_if_served(XFORMERS, case, "bfloat16")
    check(XFORMERS, case, "float32", backward=False)


def test_passes_the_self_check_with_a_window(monkeypatch):
    pretend(monkeypatch, MACHINE, self_check=True)
    check(XFORMERS, case_named("causal_window"), "float16")


def test_grouped_heads_are_copied_only_for_backward(calls):
    kernel, arguments = load(XFORMERS), with_grad(case_named("grouped").arguments("float16"), "qk")
    with torch.no_grad():
        kernel(**arguments)
        assert "copies k and v" not in kernel.explain(**arguments)
    kernel(**arguments)
    assert [k.data_ptr() == arguments["k"].data_ptr() for _, k, _ in calls] == [True, False]
    assert "copies k and v" in kernel.explain(**arguments)


def test_dropout():
    kernel, arguments = load(XFORMERS), case_named("grouped").arguments("float16")
    assert not torch.equal(kernel(**arguments, dropout_p=0.5), kernel(**arguments))
    assert not kernel(**arguments, dropout_p=1.0).any()


def test_a_package_with_no_attention_is_broken(monkeypatch):
    monkeypatch.delattr(sys.modules["xformers.ops"], "memory_efficient_attention")
    with pytest.raises(NoKernelError, match=r"xformers has no attention.*reinstall"):
        load(XFORMERS)
