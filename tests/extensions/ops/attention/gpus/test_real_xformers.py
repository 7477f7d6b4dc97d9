"""The adapter against xformers' own bias classes, input checks and kernel limits."""

import importlib.metadata

import pytest
import torch
from hypothesis import given
from torch._subclasses.fake_tensor import FakeTensorMode

from kernel_loader.extensions.ops.attention.samples.cases import attention_case
from tests.extensions.ops.attention.gpus import xformers_stand_in
from tests.extensions.ops.attention.gpus.gpu_cases import (
    ADAPTER_CASES,
    examples,
    packed_case,
    random_cases,
)
from tests.extensions.ops.attention.gpus.pretend import (
    XFORMERS,
    check,
    check_if_served,
    deterministic_mode,
    load,
    pretend,
    refusal,
)
from tests.support.machines import A100, B200, T4, machine

pytestmark = pytest.mark.slow

CASES = (
    *ADAPTER_CASES,
    attention_case("wide_window", 1, 5, 7, (2, 1), 192, value_dim=128, causal=True, window=(2, 0)),
    packed_case("wide_packed", [3, 4], [5, 4], dim=320, causal=True, window=(2, 0)),
)


def use(monkeypatch, gpu):
    """Only the arithmetic is replaced. Returns the list of calls."""
    from xformers import ops
    from xformers.ops import fmha

    pretend(
        monkeypatch, machine(gpu, packages={"xformers": importlib.metadata.version("xformers")})
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    monkeypatch.setattr(fmha.common, "_built_with_cuda", True)
    monkeypatch.setattr(fmha.common.AttentionOpBase, "is_available", classmethod(lambda op: True))
    calls = []

    def on_gpu(x):
        with FakeTensorMode():
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    def kernel(q, k, v, **keywords):
        fmha.Inputs(q, k, v, **keywords).validate_inputs()
        inputs = fmha.Inputs(*map(on_gpu, (q, k, v)), **keywords)
        passes = ["FwOp", "BwOp"] if q.requires_grad else ["FwOp"]
        reasons = [
            [why for name in passes for why in getattr(module, name).not_supported_reasons(inputs)]
            for module in (fmha.flash, fmha.cutlass)
        ]
        assert [] in reasons
        calls.append(keywords["attn_bias"])
        return xformers_stand_in.memory_efficient_attention(q, k, v, **keywords)

    monkeypatch.setattr(ops, "memory_efficient_attention", kernel)
    return calls


def test_what_we_accept_in_deterministic_mode_has_a_kernel(monkeypatch):
    for gpu, trains in ((T4, True), (A100, True), (B200, False)):
        use(monkeypatch, gpu)
        with deterministic_mode():
            served = [case for case in CASES if not refusal(XFORMERS, case, "float16", True)]
            for case in served:
                check(XFORMERS, case, "float16")
        assert bool(served) == trains


@pytest.mark.parametrize("gpu", [T4, A100, B200], ids=str)
def test_what_we_accept_has_a_kernel_and_matches_float64(monkeypatch, gpu):
    calls = use(monkeypatch, gpu)
    for case in CASES:
        for dtype in ("float32", "float16"):
            for backward in (False, True):
                if not refusal(XFORMERS, case, dtype, backward):
                    check(XFORMERS, case, dtype, backward)
    assert {type(bias).__name__ for bias in calls} == {
        "NoneType",
        "LowerTriangularFromBottomRightMask",
        "LowerTriangularFromBottomRightLocalAttentionMask",
        "BlockDiagonalMask",
        "BlockDiagonalCausalFromBottomRightMask",
        "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    }


def test_random_calls_match_float64(monkeypatch):
    use(monkeypatch, A100)

    @examples(50)
    @given(random_cases(12, causal_windows=True))
    def run(case):
        assert check_if_served(XFORMERS, case, "float16")

    run()


def test_hollow_release(monkeypatch):
    """Needs xformers 0.0.36 without mslk. Its metadata shows that; so must its import."""
    version = importlib.metadata.version("xformers")
    for mslk, reason in (("0.0.0", "takes its attention from mslk"), ("1.1.0", "No module.*mslk")):
        pretend(monkeypatch, machine(A100, packages={"xformers": version, "mslk": mslk}))
        with pytest.raises(RuntimeError, match=reason):
            load(XFORMERS)
