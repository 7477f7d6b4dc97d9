"""On a GPU, a mask becomes a bias once for a pass. The CPU and the stand-ins play the GPU."""

import pytest
import torch

pytest.importorskip("transformers")

from kernel_loader import record_calls
from kernel_loader.integrations.transformers import register
from kernel_loader.integrations.transformers.attention import bias
from tests.extensions.ops.attention.gpus.conftest import torch_kernels  # noqa: F401
from tests.extensions.ops.attention.gpus.pretend import TORCH_CUDA
from tests.support import architectures
from tests.support import language_models as lm
from tests.support.accelerator import Graph, as_accelerator, waits
from tests.support.dropins import assert_near
from tests.support.operators import Operators


class MaskReaders(Operators):
    """Counts the operators that read a 4-D bool tensor."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masks = [x for x in args if isinstance(x, torch.Tensor) and x.dtype == torch.bool]
        self.count += not func.is_view and any(mask.dim() == 4 for mask in masks)
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    register()
    monkeypatch.setattr(bias, "_GPUS", ("cpu",))
    with as_accelerator():
        yield


@pytest.mark.usefixtures("torch_kernels")
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("model_type", ["modernbert", "llama"])
def test_more_layers_read_the_mask_no_more_often(monkeypatch, model_type, mode):
    monkeypatch.setenv("KERNEL_LOADER_PREFER", TORCH_CUDA)
    batch, counts = lm.batch("right"), []
    for layers in (2, 6):
        sizes = dict(num_hidden_layers=layers, num_key_value_heads=4)
        if model_type == "modernbert":  # its two kinds of layers take turns with two masks
            sizes.update(
                local_attention=4,
                layer_types=["full_attention", "sliding_attention"] * (layers // 2),
            )
        stock, ours = (
            architectures.tiny(model_type, x, **sizes) for x in ("eager", "kernel_loader")
        )
        with mode(), record_calls() as calls, MaskReaders() as seen:
            got = ours(**batch)[0]
        real = batch["attention_mask"].bool()
        assert_near(got[real], stock(**batch)[0][real], 1e-4)
        assert calls.counts == {TORCH_CUDA: layers}
        counts.append(seen.count)
    assert 0 < counts[0] == counts[1]


def test_each_pass_and_each_replay_sees_a_mask_that_has_changed(served):
    stock, ours = (architectures.tiny("llama", name) for name in ("sdpa", "kernel_loader"))
    ids, mask = lm.batch()["input_ids"], torch.ones(2, 1, lm.LENGTH, lm.LENGTH).tril().bool()

    @torch.no_grad()
    def run(model=ours):
        return model(ids, attention_mask=mask).logits

    graph = Graph(run)
    for key in (1, 2):
        mask.data[..., key] = False  # which no version records
        with waits() as waited:
            got = run()
        assert not waited and served[-1].options["attn_mask"].dtype == torch.float32
        assert_near(got, run(stock), 1e-4)
        assert_near(graph.replay(), got)
