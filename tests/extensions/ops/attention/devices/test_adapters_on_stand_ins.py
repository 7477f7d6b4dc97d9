"""The NPU and TPU adapters' own logic, on CPU tensors, against kernels that enforce their rules."""

import dataclasses
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention import (
    FlashAttentionNpuExtension,
    FlashAttentionXlaExtension,
)
from tests.support import npu_operators
from tests.support.adapter_calls import adapter_calls, assert_adapts
from tests.support.conformance import samples_of


def pallas(q, k, v, causal, q_segment_ids, kv_segment_ids, sm_scale, ab, partition_spec, mesh):
    (queries, dim), keys = q.shape[2:], k.shape[2]
    assert q.shape[:2] == k.shape[:2] and k.shape == v.shape and (dim <= 128 or dim % 128 == 0)
    assert keys in (128, 256) or keys % 512 == 0
    assert q.requires_grad or not (k.requires_grad or v.requires_grad)
    assert queries <= 512 or queries % 1024 == 0 or not q.requires_grad
    assert ab is None or (ab.shape == (*q.shape[:3], keys) and ab.isfinite().all())
    scores = (q @ k.mT + (0 if ab is None else ab)) * sm_scale
    shown = torch.ones(queries, keys, dtype=torch.bool).tril(0 if causal else keys)
    if q_segment_ids is not None:
        assert q_segment_ids.dtype == kv_segment_ids.dtype == torch.int32
        shown = shown & (q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    return (scores + torch.where(shown, 0.0, -2e38)).softmax(-1) @ v


def private_copy(module, vendor_modules):
    """The adapter bound to stand-ins, leaving no trace in `sys.modules`."""
    spec = importlib.util.find_spec(f"kernel_loader.extensions.{module}")
    copy = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in vendor_modules.items():
            patch.setitem(sys.modules, name, stand_in)
        spec.loader.exec_module(copy)
    return copy


KERNELS = SimpleNamespace(custom_kernel=SimpleNamespace(flash_attention=pallas))
npu = private_copy("ops.attention.adapters.npu", {"torch_npu": npu_operators})
rotary = private_copy("ops.rotary.npu", {"torch_npu": npu_operators})
xla = private_copy(
    "ops.attention.adapters.xla", {"torch_xla": KERNELS, "torch_xla.experimental": KERNELS}
)
draw = Draw(0, torch.float32)


def qkv(queries, keys, heads=1, dim=4):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: draw(1, length, heads, dim) for name, length in lengths.items()}


@pytest.mark.parametrize("adapter", [npu, xla], ids=["npu", "xla"])
@settings(max_examples=120, derandomize=True, deadline=None)
@given(call=adapter_calls())
def test_random_calls_match_float64(adapter, call):
    assert_adapts(adapter.flash_attention, call)


def test_npu_splits_more_sequences_than_one_call_takes():
    q, k, v = (x[0] for x in qkv(1030, 1030).values())
    info = SeqLenInfo.from_lengths([1] * 1030)
    out = npu.flash_attention(q, k, v, seq_len_info_q=info, seq_len_info_kv=info)
    assert torch.equal(out, v)


def test_npu_hands_over_more_heads_than_the_kernel_takes():
    call = qkv(3, 5, heads=257)
    assert_adapts(npu.flash_attention, call)
    assert "256 heads" in next(npu.notes(*call.values()))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("batch", "heads"), [(1000, 1), (40, 32), (2, 1000)])
def test_npu_rotary_past_the_operators_limits(batch, heads, interleaved):
    call = draw(batch, 3, heads, 4), draw(3, 2).cos(), draw(3, 2).sin(), interleaved
    textbook = samples_of("rotary_embedding").formula
    torch.testing.assert_close(rotary.rotary_embedding(*call), textbook(*call))


@pytest.mark.parametrize("method", ["build_aot", "build_jit"])
def test_npu_has_nothing_to_build(method):
    extension = FlashAttentionNpuExtension()
    assert not extension.support_aot and not extension.support_jit
    with pytest.raises(NotImplementedError, match="install torch_npu"):
        getattr(extension, method)()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "dim"), [(640, 640, 4), (300, 384, 130), (5, 640, 4), (600, 100, 4)]
)
def test_xla_pads_to_whole_blocks(queries, keys, dim, causal):
    call = qkv(queries, keys, dim=dim) | {"causal": causal}
    assert_adapts(xla.flash_attention, call, grad=("k", "v"))


def test_xla_explains_padding_and_expansion():
    assert list(xla.notes(*qkv(300, 640).values(), causal=True)) == [
        "pads to 1024 queries and 1024 keys"
    ]
    assert (
        "expand the mask to (1, 1, 128, 128)" in [*xla.notes(*qkv(9, 9).values(), window=(1, 1))][1]
    )


@pytest.mark.parametrize(
    ("spec", "error", "cause"),
    [
        ("data", TypeError, "must be a tuple"),
        ((object(), None, None, None), TypeError, "axis name"),
        ((("data", 1.5), None, None, None), TypeError, "axis name"),
        (("data", None), ValueError, "batch, heads, None, None"),
        (("data", None, "model", None), ValueError, "whole sequences"),
    ],
)
def test_xla_checks_the_partition_spec(spec, error, cause):
    with pytest.raises(error, match=f"partition_spec.*{cause}"):
        FlashAttentionXlaExtension(partition_spec=spec)


@dataclasses.dataclass
class Mesh:
    mesh_shape: tuple
    axis_names: tuple | None = None

    def shape(self):
        return dict(zip(self.axis_names or (0, 1), self.mesh_shape, strict=True))


def sharded_call(monkeypatch, axes, mesh=None, global_mesh=None):
    """The spec, the mesh, and the batch size and heads that reach the kernel."""
    spmd, seen = SimpleNamespace(get_global_mesh=lambda: global_mesh), []
    monkeypatch.setitem(sys.modules, "torch_xla.distributed", SimpleNamespace(spmd=spmd))

    def kernel(q, k, v, **options):
        seen.append((options["partition_spec"], options["mesh"], q.shape[:2]))
        return pallas(q, k, v, **options)

    sharding = {"partition_spec": (*axes, None, None), "mesh": mesh, "kernel": kernel}
    assert_adapts(lambda *args: xla.flash_attention(*args, **sharding), qkv(3, 5))
    return seen[0]


@pytest.mark.parametrize(
    ("names", "axes", "expected", "sizes"),
    [
        (("data", "model"), (0, 1), ("data", "model"), (3, 2)),
        (("data", "model"), ((1, "data"), None), (("model", "data"), None), (6, 1)),
        (None, (None, 0), (None, 0), (1, 3)),
    ],
)
def test_xla_names_axes_as_the_mesh_does(monkeypatch, names, axes, expected, sizes):
    mesh = Mesh((3, 2), names)
    assert sharded_call(monkeypatch, axes, mesh) == ((*expected, None, None), mesh, sizes)


@pytest.mark.parametrize("axis", ["tensor", 2, -1])
def test_xla_refuses_an_axis_that_the_mesh_lacks(monkeypatch, axis):
    with pytest.raises(ValueError, match=f"axis {axis!r}, which the mesh lacks"):
        sharded_call(monkeypatch, (axis, None), Mesh((3, 2), ("data", "model")))


def test_xla_shards_both_passes_by_one_mesh(monkeypatch):
    for mesh in (None, Mesh((3, 2))):
        assert sharded_call(monkeypatch, (0, 1), mesh, Mesh((3, 2)))[1] == Mesh((3, 2))
    with pytest.raises(ValueError, match=r"mesh is .*\(2, 3\).*global mesh.*\(3, 2\)"):
        sharded_call(monkeypatch, (0, 1), Mesh((2, 3)), Mesh((3, 2)))
