"""Later layers call the first one's kernel themselves. Stand-ins compute for torch's kernels."""
# ruff: noqa: F811

import contextlib

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernel_loader import patch, record_calls
from kernel_loader._dispatch import ops
from kernel_loader.integrations.transformers.attention import bias, repeats
from kernel_loader.integrations.transformers.attention.function import attention
from tests.extensions.ops.attention.gpus.conftest import torch_kernels  # noqa: F401
from tests.support.patching import tiny

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch puts cuDNN last")
LAYERS = 3
IDS = torch.randint(3, 50, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def direct(torch_kernels, monkeypatch):
    """Whether each layer's call was made directly."""

    def noting(self, *tensors):
        out = call(self, *tensors)
        made.append(out is not None)
        return out

    made, call = [], repeats.Repeat.__call__
    monkeypatch.setattr(repeats.Repeat, "__call__", noting)
    monkeypatch.setattr(repeats, "_thread", repeats._Thread())
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "flash_attention_torch_cuda")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(bias, "_GPUS", ("cpu",))
    ops.forget()
    yield made
    ops.forget()


def patched(family, **settings):
    model = tiny(family, transformers.AutoModel, num_hidden_layers=LAYERS, **settings)
    return patch(model.half(), replay=False)


def results(model, mask, trains=False):
    with torch.set_grad_enabled(trains):
        out = model(IDS, attention_mask=mask).last_hidden_state
    weight = model.get_input_embeddings().weight
    return [out, *(torch.autograd.grad(out.float().sin().sum(), weight) if trains else ())]


def padding(real):
    return (torch.arange(20) < torch.tensor([[20], [real]])).long()


@pytest.mark.parametrize(
    ("family", "is_padded", "trains", "kernels"),
    [
        ("bert", True, False, {"efficient", "cudnn"}),
        ("bert", True, True, {"efficient"}),
        ("llama", False, False, {"flash", "cudnn"}),
        ("llama", False, True, {"flash"}),
    ],
)
def test_each_pass_gives_what_the_op_gives(
    direct, torch_kernels, family, is_padded, trains, kernels
):
    model, torch_kernels.prefers_cudnn = patched(family), not trains
    masks = [padding(real) if is_padded else None for real in (5, 11, 17)]
    found = [results(model, mask, trains) for mask in masks]
    assert direct == [False, *[True] * (LAYERS - 1)] * len(masks)
    assert {*torch_kernels.calls} == kernels
    with record_calls() as calls:
        expected = [results(model, mask, trains) for mask in masks]
    assert calls.counts["flash_attention_torch_cuda"] == LAYERS * len(masks)
    torch.testing.assert_close(found, expected)


def test_a_layer_with_another_scale_makes_its_own_call(direct):
    model = patched("llama")
    model.layers[1].self_attn.scaling = 3.0
    found = results(model, None)
    assert direct == [False, False, True]
    with record_calls():
        torch.testing.assert_close(found, results(model, None))


def test_a_mask_that_changes_within_a_pass_is_read_again(direct):
    def hide_more(layer, args):
        args[1][..., 2:] = False

    model, mask = patched("bert"), padding(9).bool()[:, None, None].repeat(1, 1, 20, 1)
    model.encoder.layer[2].register_forward_pre_hook(hide_more)
    found = results(model, mask.clone())
    assert direct == [False, True, False]
    with record_calls():
        torch.testing.assert_close(found, results(model, mask.clone()))


def test_a_kernel_that_is_turned_off_within_a_pass_is_not_called(direct, torch_kernels):
    model, torch_kernels.prefers_cudnn = patched("llama"), False
    with contextlib.ExitStack() as stack:

        def turn_off(*_):
            stack.enter_context(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION))

        model.layers[2].register_forward_pre_hook(turn_off)
        results(model, None)
    assert torch_kernels.calls == ["flash", "flash", "efficient"]


def test_a_mask_of_fewer_dimensions_goes_to_the_op(direct):
    """More queries than keys, and causal from the top left, make such a mask."""
    q, k, v = (torch.randn(1, 2, length, 8).half() for length in (5, 3, 3))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    for layer in [torch.nn.Module().eval() for _ in range(2)]:
        found, _ = attention(layer, q, k, v, is_causal=True)
        torch.testing.assert_close(found, expected.transpose(1, 2), atol=2e-3, rtol=0)
    assert direct == [False, False]
