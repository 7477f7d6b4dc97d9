"""Layers and patched models under torch's tools, beside the stock ones."""

import copy
import io
import warnings

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from kernel_loader import nn, record_calls
from kernel_loader.integrations.transformers import patch
from tests.extensions.runtime.test_torch_tools import CLOSE, in_a_new_process
from tests.support.patching import IDS, tiny

LAYERS = {
    "Linear": ((6, 5), {}),
    "Linear without bias": ((6, 5), {"bias": False}),
    "LayerNorm": ((6,), {}),
    "LayerNorm of planes": (((3, 6),), {"elementwise_affine": False}),
    "RMSNorm": ((6,), {}),
    "RMSNorm with eps": (((3, 6),), {"eps": 0.1}),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
PADDING = torch.tensor([[1] * 9, [1] * 6 + [0] * 3])
LONGER = torch.randint(3, 50, (3, 12), generator=torch.Generator().manual_seed(1))


def layers(name):
    torch.manual_seed(0)
    args, options = LAYERS[name]
    stock, ours = (getattr(home, name.split()[0])(*args, **options) for home in (torch.nn, nn))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, padding):
        return self.model(ids, attention_mask=padding, use_cache=False).logits


def models(family, **settings):
    auto = transformers.AutoModelForMaskedLM if family == "bert" else None
    stock = tiny(family, auto or transformers.AutoModelForCausalLM, **settings)
    return Logits(stock).eval(), Logits(patch(copy.deepcopy(stock))).eval()


@each_layer
def test_a_layer_traces_with_no_warning(name):
    stock, ours = layers(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(ours, torch.randn(2, 3, 6))
    x = torch.randn(5, 3, 6)
    assert_close(traced(x), stock(x))


@pytest.mark.slow
def test_a_trace_may_be_the_first_call_of_a_process():
    in_a_new_process("""if True:
        import torch
        from kernel_loader import nn
        layer, x = nn.Linear(256, 256), torch.randn(300, 256)
        traced = torch.jit.trace(layer, torch.randn(256, 256))
        torch.testing.assert_close(traced(x), torch.nn.Linear.forward(layer, x))
    """)


@each_layer
def test_a_layer_scripts_on_torchs_own_code(name):
    stock, ours = layers(name)
    saved = io.BytesIO(torch.jit.script(ours).save_to_buffer())
    scripted, x = torch.jit.load(saved), torch.randn(2, 3, 6)
    assert torch.equal(scripted(x), stock(x))
    assert "kernel_loader::" not in str(scripted.inlined_graph)


def test_patched_layers_of_torchs_script():
    stock, ours = (model.model.cls.predictions for model in models("bert"))
    x = torch.randn(2, 32)
    for path in ("transform.dense", "transform.LayerNorm"):
        scripted = torch.jit.script(ours.get_submodule(path))
        assert torch.equal(scripted(x), stock.get_submodule(path)(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("family", ["bert", "llama", "gpt2"])
def test_a_patched_model_traces_at_one_size_and_runs_at_another(family):
    stock, ours = models(family)
    traced = torch.jit.trace(ours, (IDS, torch.ones_like(IDS)))
    padding = (torch.arange(12) < torch.tensor([[12], [5], [8]])).long()
    assert "kernel_loader::flash_attention" in str(traced.inlined_graph)
    assert_close(traced(LONGER, padding), stock(LONGER, padding), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_patched_model_exports(strict):
    stock, ours = models("llama")
    program = torch.export.export(ours, (IDS, torch.ones_like(IDS)), strict=strict)
    assert_close(program.module()(IDS, PADDING), stock(IDS, PADDING), **CLOSE)


def through_onnx(module, example, given, dynamo, path):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(module.eval(), example, path, dynamo=dynamo)
    session = ReferenceEvaluator(str(path))
    feed = {name: x.numpy() for name, x in zip(session.input_names, given, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@each_layer
def test_a_layer_exports_to_onnx(name, dynamo, tmp_path):
    (stock, ours), x = layers(name), torch.randn(2, 3, 6)
    if name.startswith("RMSNorm") and not dynamo:
        pytest.skip("the older exporter does not take torch's own RMSNorm")
    for _ in range(3):  # a plan must not hide the call from the exporter
        ours(x)
    got = through_onnx(ours, (torch.randn(2, 3, 6),), (x,), dynamo, tmp_path / "layer.onnx")
    assert_close(got, stock(x), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_patched_model_exports_to_onnx(family, dynamo, tmp_path):
    stock, ours = models(family)
    example = (IDS.flip(1), torch.ones_like(IDS))
    got = through_onnx(ours, example, (IDS, PADDING), dynamo, tmp_path / "model.onnx")
    assert_close(got, stock(IDS, PADDING), **CLOSE)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("padding", [None, PADDING], ids=["whole", "padded"])
def test_the_flop_counter_counts_what_it_does_for_stock(padding, backward):
    def flops(model):
        for _ in range(3):  # with plans in place
            model(IDS, padding)
        with FlopCounterMode(display=False) as counter:
            logits = model(IDS, padding)
            if backward:
                logits.sum().backward()
        return counter.get_total_flops()

    stock, ours = models("llama")
    assert flops(ours) == flops(stock) > 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_functionalize_and_jvp_of_a_patched_model(family):
    def results(wrapped):
        def logits(x):
            return wrapped.model(inputs_embeds=x, use_cache=False).logits

        return torch.func.functionalize(logits)(x), torch.func.jvp(logits, (x,), (x.cos(),))

    warnings.filterwarnings("ignore", "kernel-loader: flash_attention_reference serves")
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
    stock, ours = models(family, attn_implementation="eager")
    assert_close(results(ours), results(stock), rtol=1e-4, atol=1e-4)


def gradients_of_a_penalty(loss, parameters):
    first = torch.autograd.grad(loss, parameters, create_graph=True)
    penalty = sum(grad.square().sum() for grad in first)
    return torch.autograd.grad(penalty, parameters, materialize_grads=True)


@each_layer
def test_a_layer_has_stocks_second_derivatives(name):
    def results(layer, x):
        return gradients_of_a_penalty(layer(x).sin().sum(), [x, *layer.parameters()])

    (stock, ours), x = layers(name), torch.randn(2, 3, 6)
    want = results(stock.double(), x.double().requires_grad_())
    assert_close(results(ours, x.requires_grad_()), want, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_patched_model_has_stocks_second_derivatives(family):
    def results(model):
        model.set_attn_implementation("eager")  # fused attention has none, in torch either
        return gradients_of_a_penalty(model(IDS, labels=IDS).loss, [*model.parameters()])

    stock, ours = (wrapped.model for wrapped in models(family))
    with record_calls() as calls:
        got = results(ours)
    assert {"cross_entropy_cpu"} < {name for name in calls.counts if name.endswith("_cpu")}
    assert_close(got, results(stock), rtol=1e-3, atol=1e-4)
