"""`enable` and `disable`, on tiny random models."""

import copy
import functools
import inspect
import pickle
import re
import types

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

from kernel_loader import KernelLoader, describe, patch, unpatch  # noqa: E402
from kernel_loader.integrations.diffusers import disable, enable  # noqa: E402
from tests.support.dropins import OURS, assert_near, assert_same_gradients  # noqa: E402
from tests.support.plain_models import counted  # noqa: E402


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=12,
    )
    latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 12)
    real = torch.arange(7) < torch.tensor([[7], [3]])
    return model, lambda m: m(latents, 10, text, encoder_attention_mask=real).sample


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    image = torch.randn(1, 3, 8, 8)
    return model, lambda m: m(image).sample


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = (torch.randn(1, 16, 4), torch.randn(1, 5, 12), torch.randn(1, 8), torch.ones(1))
    positions = dict(img_ids=torch.randn(16, 3), txt_ids=torch.randn(5, 3))
    return model, lambda m: m(*inputs, **positions).sample


@pytest.mark.parametrize("make", [unet, vae, flux])
@torch.no_grad()
def test_every_attention_layer_is_served_until_disabled(served, make):
    model, run = make()
    other, want = copy.deepcopy(model), run(model)
    enable(model)
    enable(model)
    assert_near(run(model), want)
    assert [call.extension for call in served] == [OURS] * len(model.attn_processors)
    served.clear()
    run(other)
    disable(model)
    assert torch.equal(run(model), want) and not served
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("make", [unet, flux])
def test_training_with_checkpoints(served, make):
    model, run = make()
    want = run(model)
    model.enable_gradient_checkpointing()
    enable(model)
    assert_same_gradients(run(model), want, list(model.parameters()), 1e-4)
    assert len(served) > len(model.attn_processors) and served.names == {OURS}


def test_a_backend_can_be_chosen_for_a_pipeline(served):
    model, run = vae()
    pipeline = types.SimpleNamespace(components={"vae": model, "scheduler": object()})
    enable(pipeline, KernelLoader(disable=["*_cpu", "*_xla"]))
    run(model)
    assert served.names == {"flash_attention_sdpa"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_on_its_own_weights(served, duplicate):
    model, run = vae()
    want = run(model)
    enable(model, KernelLoader())
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_near(run(twin), want)
    assert served.names == {OURS}


def test_hooks_of_other_libraries_survive(served):
    model, run = vae()
    layer, calls = model.encoder.mid_block.attentions[0], []

    def hook(label):
        inner = layer.forward
        layer.forward = lambda *args, **kwargs: calls.append(label) or inner(*args, **kwargs)

    signature = inspect.signature(layer.forward)
    enable(model)
    assert inspect.signature(layer.forward) == signature
    disable(model)
    hook("before")
    enable(model)
    hook("after")
    disable(model)
    run(model)
    assert calls == ["after", "before"] and not served


@pytest.mark.parametrize("library", ["accelerate", "diffusers"])
def test_a_hook_from_before_may_be_removed(served, library):
    model, run = vae()
    layer = model.encoder.mid_block.attentions[0]
    if library == "accelerate":
        hooks = pytest.importorskip("accelerate.hooks")
        hooks.add_hook_to_module(layer, hooks.ModelHook())
        remove = functools.partial(hooks.remove_hook_from_module, layer)
    else:
        registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(layer)
        registry.register_hook(diffusers.hooks.ModelHook(), "own")
        remove = functools.partial(registry.remove_hook, "own")
    enable(model)
    run(model)
    remove()
    run(model)
    assert [call.extension for call in served] == [OURS] * 2 * len(model.attn_processors)


@pytest.mark.parametrize("make", [unet, flux])
@torch.no_grad()
def test_patch_takes_a_pipeline_and_saves_a_stock_model(make, tmp_path):
    model, run = make()
    want, pipeline = run(model), types.SimpleNamespace(components={"model": model, "steps": 1})
    with counted() as calls:
        assert_near(run(patch(pipeline).components["model"]), want)
    assert calls["flash_attention"] == len(model.attn_processors) and calls["linear"]
    assert re.search(r"Attention +\d+ +flash_attention", describe(pipeline))
    model.save_pretrained(tmp_path)
    assert_near(run(type(model).from_pretrained(tmp_path)), want)
    assert torch.equal(run(unpatch(pipeline).components["model"]), want)


@pytest.mark.slow
@torch.no_grad()
def test_compiles_whole():
    model, run = flux()
    want, graphs = run(model), []
    enable(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert_near(run(compiled), want)
    assert "ops.kernel_loader" in graphs[0]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or a pipeline"):
        enable("unet")
    with pytest.raises(ValueError, match="has no attention layer"):
        enable(torch.nn.Linear(2, 2))
