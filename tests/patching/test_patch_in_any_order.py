"""`patch` and `unpatch` among other tools that wrap layers, beside a twin that is never patched."""

import copy
import functools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from kernel_loader.integrations.transformers import patch, unpatch
from tests.support.drawn import seeded
from tests.support.patching import IDS, results, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


def block():
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=4, intermediate_size=6, num_attention_heads=1)
    return torch.nn.Sequential(LlamaRMSNorm(4), LlamaMLP(config), torch.nn.LayerNorm(4, eps=0.1))


def doubled(module, inputs, output):
    return output * 2


class Sharded:
    pass


def swap_class_as_fsdp(layer):
    if not isinstance(layer, Sharded):
        layer.__class__ = type(f"FSDP{type(layer).__name__}", (Sharded, type(layer)), {})


def subclass(layer):
    class Shifted(type(layer)):
        def forward(self, x):
            return super().forward(x) + 0.1

    layer.__class__ = Shifted


def wrap_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) * 0.9


def _offloaded(layer, x):
    return layer._old_forward(x) * 1.1


def wrap_as_accelerate(layer):
    if not hasattr(layer, "_old_forward"):
        layer._old_forward, layer.forward = layer.forward, functools.partial(_offloaded, layer)


def unwrap_as_accelerate(layer):
    layer.forward = vars(layer).pop("_old_forward")


LAYER_STEPS = [
    lambda layer: layer.register_forward_hook(doubled),
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    lambda layer: parametrize.register_parametrization(layer, "weight", torch.nn.Dropout(0.2)),
    lambda layer: parametrize.remove_parametrizations(layer, "weight"),
    torch.nn.utils.weight_norm,
    torch.nn.utils.remove_weight_norm,
    lambda layer: prune.l1_unstructured(layer, "weight", 1),
    lambda layer: prune.remove(layer, "weight"),
    swap_class_as_fsdp,
    subclass,
    wrap_forward,
    wrap_as_accelerate,
    unwrap_as_accelerate,
]


def on_layer(step, name):
    def apply(model):
        step(model.get_submodule(name))
        return model

    return apply


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def attempt(step, model):
    """The step's result, or None if it does not apply in this state."""
    torch.manual_seed(1)
    try:
        return step(model)
    except Exception:
        return None


names = st.sampled_from(["0", "1", "1.up_proj", "1.up_proj", "1.act_fn", "2"])
layer_steps = st.builds(on_layer, st.sampled_from(LAYER_STEPS), names)
model_steps = st.sampled_from([patch, patch, unpatch, copy.deepcopy, pickled])


@seeded(50)
@given(st.booleans(), st.lists(layer_steps | model_steps, min_size=3, max_size=10))
def test_any_order_of_steps(served, patch_first, steps):
    stock, ours = block(), block()
    for step in [patch] * patch_first + steps + [unpatch]:
        if step in (patch, unpatch):
            step(ours)
        else:
            after = attempt(step, stock), attempt(step, ours)
            assert (after[0] is None) == (after[1] is None)
            stock, ours = (stock, ours) if after[0] is None else after
        served.clear()
        want, got = (attempt(lambda model: model(X), model) for model in (stock, ours))
        assert_close(got, want, atol=1e-4, rtol=1e-4)
    # A copy's closure still calls the layer that it was copied from.
    if not any(step is copy.deepcopy for step in steps):
        assert not served


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, swap_class_as_fsdp])
def test_a_layer_wrapped_after_patch_gets_its_stock_class_back(wrap, served):
    wrap(layer := patch(torch.nn.Linear(4, 4)))
    twin, name = copy.deepcopy(layer), type(layer).__name__
    want = unpatch(layer)(X)
    assert not served
    assert type(layer).__name__ == name
    assert type(layer).__bases__[-1] is torch.nn.Linear
    assert_close(twin(X), want)
    assert served  # the copy is still patched


def test_removing_a_parametrization_after_unpatch_leaves_a_stock_layer():
    layer = unpatch(parametrizations.weight_norm(patch(torch.nn.Linear(4, 4))))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is torch.nn.Linear
    assert vars(layer).keys() == vars(torch.nn.Linear(4, 4)).keys()


@pytest.mark.parametrize("wrap", [subclass, wrap_forward, wrap_as_accelerate])
def test_a_wrapper_follows_patch_and_unpatch(wrap, served):
    wrap(layer := patch(torch.nn.LayerNorm(4)))
    want = layer(X)
    assert served == {"layer_norm_cpu"}
    served.clear()
    assert_close(unpatch(layer)(X), want)
    assert_close(copy.deepcopy(layer)(X), want)
    assert not served
    assert_close(patch(layer)(X), want)
    assert served == {"layer_norm_cpu"}


def test_a_class_put_back_after_unpatch_runs_stock_code(served):
    layer = patch(torch.nn.LayerNorm(4))
    remembered = type(layer)
    unpatch(layer).__class__ = remembered
    assert_close(pickled(layer)(X), layer(X))
    assert not served


def test_a_forward_replaced_on_the_stock_class_is_followed(monkeypatch):
    layer = patch(LlamaRMSNorm(4))
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: -x)
    assert_close(layer(X), -X)


def test_a_global_hook_sees_every_layer():
    stock, ours = block(), patch(block())
    with register_module_forward_hook(doubled):
        assert_close(ours(X), stock(X))


@pytest.mark.slow
def test_a_compiled_model_follows_patch_and_unpatch():
    graphs = []

    def backend(graph, _):
        def run(*inputs):
            graphs.append(graph.code)
            return graph(*inputs)

        return run

    model = patch(block())
    wrap_as_accelerate(model[0])
    parametrizations.weight_norm(model[1].up_proj)
    want, compiled = model(X), torch.compile(model, backend=backend)
    for step in patch, unpatch:
        graphs.clear()
        assert_close(step(compiled)(X), want)
        assert ("kernel_loader" in "".join(graphs)) == (step is patch)


@pytest.mark.slow
def test_classes_do_not_share_a_limit_of_recompilations():
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=1):
        for layer in patch(block()):
            assert_close(torch.compile(layer, fullgraph=True, backend="eager")(X), layer(X))


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading_by_accelerate(patch_first, served, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, want = patch(tiny()) if patch_first else tiny(), tiny()(IDS).logits
    devices = {f"model.{name}": "cpu" for name, _ in model.model.named_children()}
    devices |= {"model.layers": "disk", "lm_head": "disk"}
    accelerate.dispatch_model(model, devices, main_device="cpu", offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta
    for step in patch, unpatch, patch, accelerate.hooks.remove_hook_from_submodules, unpatch:
        served.clear()
        step(model)
        assert_close(model(IDS).logits, want, atol=2e-5, rtol=1e-4)
        assert any(name.startswith("linear") for name in served) == (step is not unpatch)
        assert bool(served) == (step is not unpatch)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_by_peft(family, patch_first, served):
    peft = pytest.importorskip("peft")

    def adapted(model):
        config = peft.LoraConfig(
            target_modules="all-linear", r=2, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        torch.manual_seed(1)
        return peft.get_peft_model(model, config)

    stock = adapted(tiny(family))
    ours = patch(adapted(patch(tiny(family)) if patch_first else tiny(family)))
    assert_close(results(ours), results(stock), atol=2e-5, rtol=1e-4)
    assert {"flash_attention_cpu", "cross_entropy_cpu"} < served
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    assert_close(ours(IDS).logits, stock(IDS).logits, atol=2e-5, rtol=1e-4)
    served.clear()
    assert torch.equal(unpatch(ours)(IDS, labels=IDS).loss, stock(IDS, labels=IDS).loss)
    assert not served
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))
