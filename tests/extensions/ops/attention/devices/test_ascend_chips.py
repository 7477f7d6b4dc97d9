"""Which Ascend chips get torch_npu's operators. The others are passed over quietly."""

import pytest

from kernel_loader._dispatch.ranking import rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader.extensions.core.call import Call
from tests.support.machines import ASCEND, machine

OPS = ("flash_attention", "silu_and_mul", "rms_norm", "rotary_embedding")
CALL = Call("npu", 0, "float16", limits=(("head_dims", (128,)),), size="long")


def host(*chips):
    return machine(*(ASCEND._replace(name=chip) for chip in chips), packages={"torch_npu": "2.13"})


def refusals(op, host, call):
    verdicts = rank(REGISTRY.extensions(op), Settings(), host, call)
    verdict = next(v for v in verdicts if v.extension.name == f"{op}_npu")
    assert not verdict.broken
    return "; ".join(map(str, verdict.refusals))


@pytest.mark.parametrize(
    ("chips", "served"),
    [
        ("910B1 910B2C 910B4-1 910_9391 950PR_9599 1000", OPS),
        ("910 910A 910B 910ProA 910ProB 910PremiumA 310P3", ("rms_norm", "rotary_embedding")),
        ("310 310B4", ()),
    ],
)
def test_each_chip_gets_the_operators_that_it_has(chips, served):
    for chip in chips.split():
        assert tuple(op for op in OPS if not refusals(op, host(f"Ascend{chip}"), CALL)) == served


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("rms_norm", {"dtype": "bfloat16"}),
        ("rms_norm", {"features": ("mixed_dtypes",)}),
        ("rotary_embedding", {"features": ("interleaved",)}),
        ("rotary_embedding", {"features": ("partial",)}),
        ("rotary_embedding", {"limits": (("head_dims", (64,)),)}),
    ],
)
def test_calls_that_need_a_newer_chip(op, change):
    both, call = host("Ascend910A", "Ascend910B2"), CALL._replace(**change)
    assert "npu:0 is Ascend910A, needs Atlas A2" in refusals(op, both, call)
    assert not refusals(op, both, call._replace(device_index=1))


def test_fused_attention_is_not_compiled():
    compiled = CALL._replace(size=None)
    assert "torch.compile" in refusals("flash_attention", host("Ascend910B2"), compiled)
