"""Loading and dispatch on the simulated `npu` device. Run by .ci/steps/npu."""

import sys

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.ops.attention import FlashAttentionNpuExtension, contract

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("tests.support.simulated_npu" not in sys.modules, reason="needs the plugin"),
]


@pytest.fixture
def qkv():
    draw = Draw(0, torch.float32, "npu")
    return draw(2, 9, 4, 16), draw(2, 9, 2, 16), draw(2, 9, 2, 16)


def test_the_device_is_found():
    assert [str(device) for device in this_machine().accelerators] == ["simulated Ascend"]
    assert FlashAttentionNpuExtension().is_hardware_available()


def test_the_import_alone_is_not_hardware(monkeypatch):
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    assert not FlashAttentionNpuExtension().is_hardware_available()
    with pytest.raises(NoKernelError, match="found no npu device"):
        KernelLoader().load("flash_attention_npu")


def test_the_schema_is_the_real_one(qkv):
    with pytest.raises(RuntimeError, match="pre_tokens"):
        sys.modules["torch_npu"].npu_fusion_attention(*qkv, 4, "BSND", pre_tokens=1)


@pytest.mark.filterwarnings("ignore:.*square of the length")
def test_each_call_goes_to_a_backend_that_honours_it(qkv):
    attention = KernelLoader(strict=True).load("flash_attention")
    bias = torch.zeros(9, 9).to("npu").requires_grad_()
    lengths = SeqLenInfo.from_lengths([9, 4])
    assert attention.select(*qkv, causal=True) == "flash_attention_npu"
    assert attention.select(*qkv, lengths, dropout_p=0.1) == "flash_attention_npu"
    assert attention.select(*qkv, attn_mask=bias) == "flash_attention_sdpa"
    assert attention.select(*qkv, softcap=3.0) == "flash_attention_reference"
    assert "must expand the mask" in attention.explain(*qkv, attn_mask=bias.detach())


def test_a_compiled_call_avoids_the_fused_operator(qkv):
    attention = KernelLoader().load("flash_attention_npu")
    for queries in (9, 1):
        with pytest.MonkeyPatch.context() as patch:  # the simulated tensors cannot be traced
            patch.setattr(contract, "is_compiling", lambda: True)
            with pytest.raises(NoKernelError, match=r"does not support torch\.compile"):
                attention.select(qkv[0][:, :queries], *qkv[1:])


def test_the_other_ops_use_their_adapters(qkv):
    x, table = qkv[0], torch.ones(9, 8).to("npu")
    calls = {"rms_norm": [x], "silu_and_mul": [x, x], "rotary_embedding": [x, table, table]}
    for op, args in calls.items():
        assert KernelLoader(strict=True).load(op).select(*args) == f"{op}_npu"


def test_dropout_keeps_the_complement(qkv):
    q, k, v = qkv
    attention = KernelLoader().load("flash_attention_npu")
    torch.manual_seed(0)
    out = attention(q, k[:, :1], v[:, :1], dropout_p=0.2).cpu()
    assert 0.1 < (out == 0).float().mean() < 0.35
    assert not attention(q, k, v, dropout_p=1.0).cpu().any()


def test_autocast_follows_the_device(qkv):
    with torch.autocast("npu", torch.bfloat16):
        assert KernelLoader().load("flash_attention_npu")(*qkv).dtype == torch.bfloat16


def test_flipped_mask_polarity_is_caught(qkv, registry, monkeypatch):
    def flipped(*args, atten_mask, **kwargs):
        return torch.ops.npu.npu_fusion_attention(*args, atten_mask=~atten_mask, **kwargs)

    monkeypatch.setattr(sys.modules["torch_npu"], "npu_fusion_attention", flipped)
    KernelLoader.register_extension(FlashAttentionNpuExtension())  # one that was never checked
    mask = torch.ones(9, 9, dtype=torch.bool).tril().to("npu")
    with pytest.warns(UserWarning, match="flash_attention_npu is broken.*self-check"):
        chosen = KernelLoader().load("flash_attention").select(*qkv, attn_mask=mask)
    assert chosen == "flash_attention_sdpa"
