"""What each GPU extension refuses, by package version and GPU."""

import pytest

from kernel_loader._dispatch.ranking import availability
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.ops.attention.adapters import gpu_backends
from kernel_loader.extensions.ops.attention.triton import FlashAttentionTritonExtension
from tests.support.machines import (
    A100,
    B200,
    H100,
    MI300,
    OLD_RADEON,
    RTX4090,
    RTX5090,
    T4,
    machine,
)

DAO = gpu_backends.FlashAttentionDaoCudaExtension()
XFORMERS = gpu_backends.FlashAttentionXformersCudaExtension()
TRITON = FlashAttentionTritonExtension()


def reasons(gpus, packages, words):
    """`words` are features, but for a dtype, head sizes as "192/128", "tracing" and "cuda:1"."""
    call, features = Call("cuda", 0, "float16", limits=(("head_dims", (64, 64)),), size="long"), []
    for word in words.split():
        if word[0].isdigit():
            sizes = [int(size) for size in word.split("/")]
            call = call._replace(limits=(("head_dims", (sizes[0], sizes[-1])),))
            features += ["value_dim"] * (len(sizes) - 1)
        elif word in ("float32", "bfloat16"):
            call = call._replace(dtype=word)
        elif word == "tracing":
            call = call._replace(size=None)
        elif word == "cuda:1":
            call = call._replace(device_index=1)
        else:
            features.append(word)
    options = ("attn_mask",) if "bool_mask" in features else ()
    call = call._replace(features=tuple(features), options=options)
    versions = dict(package.split("=") for package in packages.split())
    made_up = machine(*(gpus if isinstance(gpus, list) else [gpus]), packages=versions)
    extension = {"f": DAO, "x": XFORMERS, "t": TRITON}[packages[0]]
    found = availability(extension, made_up) or list(extension._call_refusals(call, made_up))
    assert not any(refusal.broken for refusal in found)
    return "; ".join(map(str, found))


FA2, FA3, FA4 = "flash-attn=2.8.3", "flash-attn-3=3.0.0", "flash-attn-4=4.0.0b43"
XF, TL = "xformers=0.0.33", "triton=3.7.1"
TRAINS = "backward deterministic"


@pytest.mark.parametrize(
    ("gpus", "packages", "call"),
    [
        (A100, "flash-attn=2.1.0", "causal packed dropout backward"),
        (A100, FA2, "256 dropout backward tracing"),
        (RTX4090, FA2, "256 backward"),
        (MI300, FA2, "window alibi packed backward"),
        (H100, FA3, "softcap return_lse tracing"),
        (H100, f"flash-attn=2.0.9 {FA3}", ""),
        (B200, FA4, "192/128 sinks return_lse backward"),
        ([T4, H100], FA3, "cuda:1"),
        (T4, XF, "float32 packed backward 512"),
        (A100, XF, "causal window backward"),
        (MI300, XF, "512"),
        (MI300, "xformers=0.0.29.post3", "256"),
        (MI300, "xformers=0.0.30", "512"),
        (A100, "xformers=0.0.29.post3", "512"),
        (A100, "flash-attn=2.6.0", "softcap"),
        (A100, "flash-attn=2.6.2", "softcap backward"),
        (A100, "flash-attn=2.4.1", TRAINS),
        (H100, FA3, f"192 {TRAINS}"),
        (H100, f"{FA2} {FA3}", f"256 {TRAINS}"),
        (B200, FA4, f"256 window {TRAINS}"),
        (B200, FA4, "192/128 gqa backward"),
        (A100, XF, f"causal {TRAINS}"),
        (A100, XF, f"float32 packed dropout {TRAINS}"),
        (T4, XF, f"packed {TRAINS}"),
        (A100, TL, f"window packed {TRAINS}"),
        (H100, "xformers=0.0.36 mslk=1.1.0", ""),
        (MI300, TL, "float32 softcap sinks alibi bool_mask return_lse backward tracing"),
    ],
)
def test_accepts(gpus, packages, call):
    assert reasons(gpus, packages, call) == ""


@pytest.mark.parametrize(
    ("gpus", "packages", "call", "reason"),
    [
        (A100, "flash-attn=2.0.9", "", "2.0.9 is too old"),
        (A100, "flash-attn=2.2.5", "window", "window before 2.3"),
        (A100, "flash-attn=2.3.6", "alibi", "alibi before 2.4"),
        (A100, "flash-attn=2.5.9", "softcap", "softcap before 2.6"),
        (A100, "flash-attn=2.6.1", "softcap backward", "softcap with backward before 2.6.2"),
        (A100, "flash-attn=2.4.0", TRAINS, "deterministic before 2.4.1"),
        (H100, FA3, f"193 {TRAINS}", "deterministic mode above head size 192"),
        (H100, FA3, f"64/256 {TRAINS}", "deterministic mode above head size 192"),
        (RTX5090, FA4, TRAINS, "deterministic on NVIDIA GeForce"),
        (B200, "flash-attn-4=4.0.0b27", f"256 {TRAINS}", "deterministic with backward before"),
        (B200, "flash-attn-4=4.0.0b27", "256 window backward", "window with backward before"),
        (A100, XF, f"packed {TRAINS}", "deterministic mode"),
        (A100, XF, f"padded {TRAINS}", "deterministic mode"),
        (A100, XF, f"dropout {TRAINS}", "deterministic mode"),
        (A100, XF, f"causal window {TRAINS}", "deterministic mode"),
        (B200, XF, TRAINS, "deterministic mode"),
        (MI300, XF, TRAINS, "deterministic mode on ROCm"),
        (MI300, "xformers=0.0.29.post3", "257", "head size 257 on ROCm before 0.0.30"),
        (A100, "flash-attn=2.6.3", "tracing", "torch.compile before 2.7"),
        (RTX4090, "flash-attn=2.5.0", "256 backward", "before 2.5.5"),
        (RTX4090, FA2, "200 dropout backward", "dropout above head size 192"),
        (A100, FA2, "softcap dropout", "softcap with dropout"),
        (A100, FA2, "return_lse backward", "return_lse with backward"),
        (A100, FA2, "float32", "dtype is float32"),
        (MI300, FA2, "softcap", "softcap on ROCm"),
        (T4, FA2, "", "from sm80"),
        (OLD_RADEON, FA2, "", "gfx1030"),
        ([T4, H100], FA2, "", "cuda:0 is Tesla T4"),
        (B200, FA3, "", "before sm100"),
        ([H100, B200], FA3, "cuda:1", "does not run on NVIDIA B200"),
        (H100, FA3, "dropout", "flash-attn 3 does not support dropout"),
        (H100, "flash-attn-3=3.0.0b1", "tracing", "before 3.0.0"),
        ([H100, B200], FA4, "", "one kind of GPU"),
        (MI300, FA4, "", "flash-attn 4: found AMD"),
        (A100, FA4, "backward", "backward on NVIDIA A100"),
        (RTX5090, FA4, "softcap", "softcap on NVIDIA GeForce"),
        (B200, FA4, "160", "head size 160"),
        (B200, FA4, "tracing", "torch.compile"),
        (B200, "flash-attn-4=4.0.0b4", "sinks backward", "before 4.0.0b43"),
        (A100, "xformers=0.0.22", "", "too old"),
        (A100, "xformers=0.0.36", "", "from mslk"),
        (A100, "xformers=0.0.36 mslk=0.0.0", "", "empty 0.0.0"),
        (T4, XF, "bfloat16", "bfloat16 on Tesla T4"),
        (T4, XF, "causal window backward", "needs its flash kernel"),
        (B200, XF, "float32", "needs its flash kernel"),
        (A100, XF, "window", "without causal"),
        (A100, XF, "tracing", "torch.compile"),
        (MI300, XF, "float32", "float32 on ROCm"),
        (MI300, XF, "512 backward", "above head size 256"),
        (MI300, XF, "causal window packed backward", "window over sequences"),
        (A100, "triton=3.2.0", "", "too old"),
        (T4, TL, "", "from sm80"),
        (A100, TL, "float_mask mask_grad backward", "mask_grad"),
        (A100, TL, "padded bool_mask", "a mask together with seq_len_info"),
    ],
)
def test_refuses(gpus, packages, call, reason):
    assert reason in reasons(gpus, packages, call)


def test_what_compiles_at_run_time_can_be_forbidden(monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_JIT", "0")
    assert "KERNEL_LOADER_JIT=0" in reasons(H100, TL, "")
    assert "KERNEL_LOADER_JIT=0" in reasons(H100, FA4, "")
    assert reasons(H100, f"{FA2} {FA4}", "sinks") == "flash-attn 2 does not support sinks"
