"""The real torch_xla on the CPU, with its real Pallas kernel interpreted. Run by .ci/steps/xla."""

import sys

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo
from kernel_loader.extensions.core import machine
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention import FlashAttentionXlaExtension
from kernel_loader.extensions.ops.attention.samples.cases import CASES
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.support.conformance import assert_conforms

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("tests.support.interpreted_tpu" not in sys.modules, reason="needs plugin"),
]
NAME = "flash_attention_xla"
CASE = {case.name: case for case in CASES}


@pytest.fixture
def tpu(monkeypatch):
    """Passes the CPU off as a TPU. The self-check would double the interpreter's work."""
    monkeypatch.setattr(machine, "_xla_hardware", lambda: "TPU")
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")


@pytest.fixture
def kernels():
    return sys.modules["torch_xla.experimental.custom_kernel"]


def qkv(queries, keys, batch=1, heads=1, dim=16):
    draw, lengths = Draw(0, torch.float32, "xla"), {"q": queries, "k": keys, "v": keys}
    return {name: draw(batch, length, heads, dim) for name, length in lengths.items()}


def error(out, call, **options):
    exact = textbook(**{name: x.cpu().double() for name, x in call.items()}, **options)
    return (out.cpu() - exact).abs().max()


def test_sdpa_serves_without_a_tpu():
    attention = KernelLoader(strict=True).load("flash_attention")
    assert attention.select(**qkv(5, 7), causal=True) == "flash_attention_sdpa"
    said = attention.explain(**qkv(5, 7), causal=True)
    assert "found CPU, needs a TPU" in said and "math kernel" in said
    with pytest.raises(NoKernelError, match="needs a TPU"):
        KernelLoader().load(NAME)


@pytest.mark.parametrize("case", ["causal_more_queries", "packed", "padded_keys_only", "decode"])
def test_sdpa_on_xla(case, tpu):
    assert_conforms(
        "flash_attention_sdpa", CASE[case].arguments("float32", "xla"), "float32", "qkv"
    )


def test_a_loader_turns_it_on_or_off(tpu, monkeypatch):
    monkeypatch.delenv("KERNEL_LOADER_SELF_CHECK")
    for disable, chosen in (([], NAME), (["*_xla"], "flash_attention_sdpa")):
        attention = KernelLoader(disable=disable, strict=True).load("flash_attention")
        assert attention.select(**qkv(5, 7), causal=True) == chosen


def test_640_keys_which_the_bare_kernel_gets_wrong(tpu, kernels):
    call = qkv(128, 640)
    bare = kernels.flash_attention(*(x.transpose(1, 2) for x in call.values()), sm_scale=0.25)
    assert error(bare.transpose(1, 2), call) > 0.01
    assert_conforms(NAME, call, "float32", "qkv")


@pytest.mark.parametrize(
    ("case", "dtype", "backward"),
    [
        ("grouped", "float32", False),
        ("scale_negative", "float32", True),
        ("causal_more_queries", "bfloat16", True),
        ("odd_head", "float32", False),
        ("padding_mask", "bfloat16", False),
        ("bool_mask", "float32", False),
        ("bias", "float32", True),
        ("causal_window", "float32", False),
        ("packed", "float32", True),
    ],
)
def test_matches_float64(case, dtype, backward, tpu):
    case = CASE[case]
    assert_conforms(NAME, case.arguments(dtype, "xla"), dtype, case.grad if backward else ())


def test_bottom_right_causal_over_several_blocks_without_a_gradient_for_q(tpu):
    assert_conforms(NAME, qkv(200, 600) | {"causal": True}, "float32", "kv")


def test_a_head_wider_than_the_lanes(tpu):
    assert_conforms(NAME, qkv(8, 600, dim=192), "float32")


def test_padding_becomes_segment_ids(tpu):
    info = SeqLenInfo.materialize(torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]]))
    call = qkv(5, 5, batch=2) | {"seq_len_info_q": info, "causal": True}
    assert "expand" not in KernelLoader().load(NAME).explain(**call)
    assert_conforms(NAME, call, "float32")


def test_the_partition_spec_reaches_the_kernel_with_even_shards(
    tpu, kernels, registry, monkeypatch
):
    """One CPU device cannot be sharded, so the kernel then runs whole."""
    from torch_xla import runtime
    from torch_xla.distributed import spmd

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "global_runtime_device_count", lambda: 8)
        mesh = spmd.Mesh(list(range(8)), (4, 2), ("data", "model"))
    real, seen = kernels.flash_attention, []

    def whole(q, *args, partition_spec, mesh, **kwargs):
        seen.append((q.shape[:2], partition_spec, mesh))
        return real(q, *args, **kwargs)

    monkeypatch.setattr(kernels, "flash_attention", whole)
    spec, call = ("data", "model", None, None), qkv(5, 5, batch=3)
    KernelLoader.register_extension(FlashAttentionXlaExtension(partition_spec=spec, mesh=mesh))
    assert error(KernelLoader().load(NAME)(**call), call) < 1e-5
    assert seen == [((4, 2), spec, mesh)]

    numbered = FlashAttentionXlaExtension(partition_spec=(0, 1, None, None), mesh=mesh)
    KernelLoader.register_extension(numbered)
    KernelLoader().load(NAME)(**call)
    assert seen[1] == seen[0]

    KernelLoader.register_extension(FlashAttentionXlaExtension(partition_spec=spec))
    with pytest.raises(ValueError, match="needs a mesh"):
        KernelLoader().load(NAME)(**call)
