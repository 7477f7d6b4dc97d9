"""Layers and `patch` off the CPU. Meta tensors stand in, and fail on any read by the host."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kernel_loader import KernelLoader, _Extension, nn, record_calls
from kernel_loader._dispatch import ops as _ops
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.tuning.evidence import Measurement, Tuning
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.ops.gated import SiluAndMulTriton
from kernel_loader.integrations.transformers import patch
from kernel_loader.integrations.transformers.layers.code import repeats_angles
from kernel_loader.nn._torch_serves import torch_serves
from tests.support.operators import Operators
from tests.support.patching import tiny

X = torch.empty(2, 9, 32, dtype=torch.bfloat16, device="meta")
POSITIONS = torch.arange(9, device="meta")[None]
IN_A_LAYER = {"rotary_embedding", "add_rms_norm", "silu_and_mul", "rms_norm"}


@pytest.fixture(autouse=True)
def _fresh_kernels():
    _ops.forget()
    yield
    _ops.forget()


@pytest.fixture
def asked(monkeypatch):
    """The ops whose loaded kernels were called."""
    ops, prepare = set(), Kernel.prepare

    def noting(self, /, *args, **kwargs):
        ops.add(self._contract.op)
        return prepare(self, *args, **kwargs)

    monkeypatch.setattr(Kernel, "prepare", noting)
    return ops


@pytest.fixture
def with_triton(monkeypatch):
    """Our Triton backends rank on meta tensors as on a GPU, and run the references there."""
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    monkeypatch.setattr("kernel_loader.extensions.ops.norms._torch_fuses_rms_norm", lambda: True)
    monkeypatch.setattr(TritonKernels, "devices", ("meta",))
    monkeypatch.setattr(TritonKernels, "_requires", ())
    monkeypatch.setattr(
        TritonKernels, "_implementation", lambda self: self._declaration._contract().reference
    )


def on_meta(family="llama"):
    model = patch(tiny(family)).to("meta", torch.bfloat16).model
    model.set_attn_implementation("eager")
    return model


def run_layer(model, tables=None, **keywords):
    tables = tables or model.rotary_emb(X, POSITIONS, **keywords)
    return model.layers[0](X, position_embeddings=tables)


@pytest.mark.usefixtures("with_triton")
@pytest.mark.parametrize("grad", [False, True])
def test_a_patched_layer_reaches_the_gpu_kernels(asked, grad):
    with torch.set_grad_enabled(grad):
        assert run_layer(on_meta()).shape == X.shape
    assert asked == IN_A_LAYER


@pytest.mark.usefixtures("with_triton")
def test_tables_by_layer_type_reach_the_rotary_kernel(served):
    model = on_meta("gemma3_text")
    run_layer(model, layer_type=model.config.layer_types[0])
    assert {"rotary_embedding_triton", "rms_norm_triton", "gelu_and_mul_triton"} <= served


@pytest.mark.usefixtures("with_triton")
def test_tables_of_unknown_halves_run_the_stock_rotary(asked):
    model = on_meta()
    run_layer(model, [table.clone() for table in model.rotary_emb(X, POSITIONS)])
    model.rotary_emb.register_forward_hook(lambda *_: None)  # which might change them in place
    run_layer(model)
    assert asked == IN_A_LAYER - {"rotary_embedding"}


def test_only_tables_with_equal_halves_are_recognised():
    from transformers.models.cohere.modeling_cohere import CohereRotaryEmbedding
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

    kinds = LlamaRotaryEmbedding, CohereRotaryEmbedding, GptOssRotaryEmbedding
    assert [*map(repeats_angles, kinds)] == [True, False, False]


def test_with_no_kernel_only_a_familys_norm_goes_through_the_loader(asked):
    run_layer(on_meta())
    assert asked == {"rms_norm"}


@pytest.mark.usefixtures("with_triton")
def test_the_compiler_gets_the_stock_code(monkeypatch):
    traced = []
    monkeypatch.setattr(SiluAndMulTriton, "_implementation", lambda self: lambda gate, up: up)
    layer = on_meta().layers[0]
    torch._dynamo.reset()
    torch.compile(
        lambda x: layer.mlp(layer.input_layernorm(x)),
        backend=lambda graph, _: traced.append(graph.code) or graph,
        fullgraph=True,
    )(X)
    assert "silu" in traced[0] and "rsqrt" in traced[0]


def test_a_spelled_out_gelu_becomes_one_operator():
    activation = patch(tiny("gpt2")).transformer.h[0].mlp.act
    with Operators() as seen:
        activation(X)
    assert seen.names == ["gelu"]


def layers():
    made = nn.Linear(32, 32), nn.LayerNorm(32), nn.RMSNorm(32)
    return torch.nn.Sequential(*made).to("meta", torch.bfloat16)


@pytest.mark.usefixtures("with_triton")
def test_layers_skip_the_loader_where_torch_has_the_kernel(asked):
    assert layers()[:2](X).shape == X.shape
    assert not asked
    with record_calls():
        layers()(X)
    assert asked == {"linear", "layer_norm", "rms_norm"}


@pytest.mark.usefixtures("with_triton")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="its RMSNorm gives another dtype")
def test_a_float32_weight_reaches_the_kernel(asked):
    nn.RMSNorm(32, device="meta")(X)
    assert asked == {"rms_norm"}


@pytest.mark.usefixtures("with_triton")
def test_layers_follow_a_preference(asked, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "layer_norm_triton")
    layers()[:2](X)
    assert asked == {"layer_norm"}


def test_layers_follow_timings_and_outside_extensions(registry, monkeypatch):
    assert torch_serves("linear", X) and torch_serves("layer_norm", X)
    fields = dict.fromkeys(Measurement._fields) | {"op": "layer_norm", "device": "meta"}
    tuning = Tuning([Measurement(**fields)])
    monkeypatch.setenv("KERNEL_LOADER_TUNING", "1")
    monkeypatch.setattr("kernel_loader._dispatch.loader.current_tuning", lambda: tuning)

    @KernelLoader.register_extension
    class Outside(_Extension):
        name, devices, priority = "linear_outside", ("meta",), -5

        def load(self):
            return torch.nn.functional.linear

    assert not torch_serves("linear", X) and not torch_serves("layer_norm", X)
    assert torch_serves("rms_norm", X)
