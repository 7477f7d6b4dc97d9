"""Which attention backend ranks first, on machines that we do not have."""

import pytest
import torch

from kernel_loader._dispatch.ranking import rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION, contract
from tests.support import machines as m

FA2, FA3, FA4 = {"flash-attn": "2.8.3"}, {"flash-attn-3": "3.0.0"}, {"flash-attn-4": "4.0.0b43"}
TRITON, XFORMERS = {"triton": "3.7.1"}, {"xformers": "0.0.33.post2"}
NPU, XLA = {"torch_npu": "2.13.0"}, {"torch_xla": "2.9.0"}
EVERYTHING = FA2 | TRITON | XFORMERS | NPU | XLA
CUDNN_OR_DAO = "torch_cuda" if torch.__version__ >= (2, 9) else "dao_cuda"


def verdicts(host, call, **settings):
    found = rank(REGISTRY.extensions("flash_attention"), Settings(**settings), host, call)
    return {v.extension.name.removeprefix("flash_attention_"): v for v in found}


def first(host, call, **settings):
    return next(name for name, v in verdicts(host, call, **settings).items() if not v.refusals)


def call_on(device, features="causal", dtype="bfloat16", index=0):
    limits = (("head_dims", (64, 64)),)
    return Call(device.type, index, dtype, tuple(features.split()), (), limits, "long")


# fmt: off
TABLE = [
    (m.T4, {}, "causal", "float16", "torch_cuda"),
    (m.T4, FA2 | TRITON, "causal", "float16", "torch_cuda"),
    (m.T4, EVERYTHING, "causal packed", "float16", "xformers_cuda"),
    (m.T4, EVERYTHING, "softcap", "float16", "reference"),
    (m.A100, {}, "causal window", "bfloat16", "torch_cuda"),
    (m.A100, TRITON, "causal", "bfloat16", "torch_cuda"),
    (m.A100, TRITON, "bool_mask", "bfloat16", "torch_cuda"),
    (m.A100, TRITON, "causal window", "bfloat16", "triton"),
    (m.A100, TRITON, "packed", "bfloat16", "torch_cuda"),
    (m.H100, TRITON, "causal packed backward", "bfloat16", "triton"),
    (m.H100, TRITON, "packed dropout", "bfloat16", "torch_cuda"),
    (m.H100, {}, "packed", "bfloat16", "torch_cuda"),
    (m.B200, TRITON, "packed", "bfloat16", "torch_cuda"),
    (m.A100, TRITON, "alibi", "bfloat16", "triton"),
    (m.A100, TRITON, "sinks", "bfloat16", "torch_cuda"),
    (m.A100, {"triton": "2.1.0"}, "causal window", "bfloat16", "torch_cuda"),
    (m.A100, {"flash-attn": "2.0.9"}, "causal", "bfloat16", "torch_cuda"),
    (m.A100, EVERYTHING, "causal backward", "bfloat16", "dao_cuda"),
    (m.A100, EVERYTHING, "causal", "float32", "xformers_cuda"),
    (m.A100, EVERYTHING, "causal", "float64", "sdpa"),
    (m.A100, EVERYTHING, "float_mask backward mask_grad", "bfloat16", "sdpa"),
    (m.H100, FA3, "causal backward", "bfloat16", "dao_cuda"),
    (m.H100, FA3, "causal dropout", "bfloat16", "torch_cuda"),
    (m.A100, XFORMERS, "packed backward deterministic", "bfloat16", "torch_cuda"),
    (m.A100, TRITON, "packed", "float32", "triton"),
    (m.A100, TRITON, "bool_mask sinks", "bfloat16", "triton"),
    (m.A100, TRITON, "softcap", "bfloat16", "triton"),
    (m.H100, FA2 | XFORMERS, "causal backward", "bfloat16", CUDNN_OR_DAO),
    (m.H100, FA2 | XFORMERS, "causal packed", "bfloat16", "dao_cuda"),
    (m.B200, FA2, "causal gqa", "bfloat16", CUDNN_OR_DAO),
    (m.ASCEND, NPU, "causal backward deterministic", "bfloat16", "npu"),
    (m.H100, FA3 | FA2, "causal dropout", "bfloat16", "dao_cuda"),
    (m.B200, FA3, "causal", "bfloat16", "torch_cuda"),
    (m.B200, FA4, "causal", "bfloat16", "dao_cuda"),
    (m.MI300, TRITON, "causal", "bfloat16", "sdpa"),
    (m.MI300, TRITON, "causal window", "bfloat16", "triton"),
    (m.MI300, FA2, "causal", "bfloat16", "dao_cuda"),
    (m.MI300, FA3, "causal", "bfloat16", "sdpa"),
    (m.RADEON, TRITON, "causal", "float16", "sdpa"),
    (m.RADEON._replace(arch="gfx1102"), TRITON, "causal", "float16", "triton"),
    (m.OLD_RADEON, EVERYTHING, "causal", "float16", "sdpa"),
    (m.ARC, EVERYTHING, "causal window", "bfloat16", "sdpa"),
    (m.APPLE, EVERYTHING, "causal", "float16", "sdpa"),
    (m.APPLE, EVERYTHING, "dropout", "float16", "reference"),
    (m.ASCEND, NPU, "causal packed dropout backward", "bfloat16", "npu"),
    (m.ASCEND, NPU, "float_mask backward mask_grad", "bfloat16", "sdpa"),
    (m.TPU, XLA, "causal gqa backward", "bfloat16", "xla"),
    (m.TPU, XLA, "dropout", "bfloat16", "sdpa"),
    (m.TPU, {"torch_xla": "2.7.0"}, "causal", "bfloat16", "xla"),
    (m.TPU, {"torch_xla": "2.6.1"}, "causal", "bfloat16", "sdpa"),
    (m.XLA_ON_CPU, XLA, "causal", "bfloat16", "sdpa"),
]
# fmt: on


@pytest.mark.parametrize(("device", "packages", "features", "dtype", "expected"), TABLE, ids=str)
def test_the_first_choice(device, packages, features, dtype, expected):
    host = m.machine(device, packages=packages)
    assert first(host, call_on(device, features, dtype)) == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [(m.H100, "dao_cuda"), (m.ASCEND, "npu"), (m.TPU, "xla"), (m.APPLE, "sdpa"), (m.ARC, "sdpa")],
    ids=str,
)
def test_loading_the_op_picks_one_for_the_accelerator(device, expected):
    assert first(m.machine(device, packages=EVERYTHING), None) == expected


def test_a_padded_cache_is_read_where_it_lies():
    decode = call_on(m.A100, "padded causal")._replace(size="decode")
    assert first(m.machine(m.A100, packages=EVERYTHING), decode) == "triton"
    assert first(m.machine(m.A100), decode) == "torch_cuda"


def test_vendors_are_not_given_more_sequences_than_their_grid_holds(monkeypatch):
    monkeypatch.setattr(contract, "_MODE_BOUND_DEVICES", ("meta",))
    host, bind = m.machine(m.A100, packages=EVERYTHING), FLASH_ATTENTION._contract().bind
    for batch, expected in ((65535, "dao_cuda"), (65536, "torch_cuda")):
        q = torch.empty(batch, 4, 2, 64, dtype=torch.float16, device="meta")
        assert first(host, bind(q, q, q)[0]._replace(device="cuda")) == expected


def test_flash_attn_2_gives_way_only_to_a_cudnn_that_torch_prefers():
    assert first(m.machine(m.H100, packages=FA2, cudnn=91500), call_on(m.H100)) == "dao_cuda"


def test_two_gpus_in_one_host_rank_differently():
    host = m.machine(m.T4, m.A100, packages=FA2)
    chosen = [first(host, call_on(m.T4, dtype="float16", index=index)) for index in (0, 1)]
    assert chosen == ["torch_cuda", "dao_cuda"]


def test_xla_can_be_turned_off():
    assert first(m.machine(m.TPU, packages=XLA), call_on(m.TPU), disable=("*_xla",)) == "sdpa"


@pytest.mark.parametrize(
    ("host", "name", "reason", "broken"),
    [
        (m.machine(), "npu", "package torch_npu is not installed; fix: pip install", False),
        (m.machine(packages=NPU), "npu", "found no npu device, needs an Ascend NPU", False),
        (m.machine(packages=NPU, errors={"npu": "ImportError: libhccl"}), "npu", "libhccl", True),
        (m.machine(m.TPU, packages={"torch_xla": "2.6.1"}), "xla", "too old, needs 2.7", False),
    ],
)
def test_absent_too_old_and_broken_are_told_apart(host, name, reason, broken):
    verdict = verdicts(host, None)[name]
    assert reason in str(verdict.refusals[0]) and verdict.broken is broken


def test_a_package_is_advised_only_for_its_hardware():
    def fix(host):
        return verdicts(host, None)["dao_cuda"].refusals[0].fix

    assert fix(m.machine(m.A100)) == "pip install flash-attn --no-build-isolation"
    assert fix(m.machine()).endswith(", on that hardware only")
