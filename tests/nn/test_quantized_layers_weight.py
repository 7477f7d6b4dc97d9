"""A quantized layer's weight reads as a tensor. Each way to train or change it works or raises."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kernel_loader import KernelLoader, QuantizedWeight, quantize
from kernel_loader.nn import QuantizedLinear

READS = {
    "linear": lambda w, x: F.linear(x, w),
    "transposed": lambda w, x: x @ w.T,
    "matmul": lambda w, x: w @ x.t(),
    "cat": lambda w, x: torch.cat([w, w]),
    "arithmetic": lambda w, x: 2 * w[3] + (1 - w.data).to(torch.float32),
    "cast": lambda w, x: w.to(torch.float64).mul_(2),
    "facts": lambda w, x: w.new_zeros(w.size(1), w.ndim, len(w)),
    "panels": lambda w, x: torch.cat([w[:32], w[32:], w[32:64], w[8:40], w[::2], w[64:32]]),
    "rows": lambda w, x: torch.stack([*w]),
    "own copy": lambda w, x: w[:8].clone().zero_() + copy.deepcopy(w[:8]).add_(1),
    "source": lambda w, x: x.new_empty(w.shape).copy_(w),
    "numpy": lambda w, x: torch.tensor(w.float().numpy()),
    "pickled view": lambda w, x: pickle.loads(pickle.dumps(w.T)).neg_(),
}
VIEWS = {
    "whole": lambda layer: layer.weight,
    "data": lambda layer: layer.weight.data,
    "panel": lambda layer: layer.weight[:32],
    "rows": lambda layer: layer.weight.data[:8],
    "of a row": lambda layer: layer.weight[3][:32].data,
    "flat": lambda layer: layer.weight.view(-1).detach(),
    "transposed": lambda layer: layer.weight.T,
    "chunk": lambda layer: layer.weight.chunk(2)[1],
    "same dtype": lambda layer: layer.weight.float().contiguous().cpu(),
    "function": lambda layer: torch.narrow(layer.weight, 1, 0, 4),
    "parameter": lambda layer: next(layer.parameters()),
    "parameter's data": lambda layer: next(layer.parameters()).data,
}
WRITES = (
    lambda w: w.zero_(),
    lambda w: w.__setitem__(..., 1.0),
    lambda w: w.__imul__(2),
    lambda w: nn.init.normal_(w),
    lambda w: torch.neg(w, out=w),
    lambda w: F.relu(w, inplace=True),
    lambda w: torch._foreach_mul_([w], 2.0),
    lambda w: setattr(w, "data", torch.ones(70, 64)),
)
UNFREEZES = {
    "layer": lambda model: model[0].requires_grad_(True),
    "model": lambda model: model.requires_grad_(),
    "loop": lambda model: [setattr(p, "requires_grad", True) for p in model.parameters()],
    "weight": lambda model: setattr(model[0].weight, "requires_grad", True),
    "weight's method": lambda model: model[0].weight.requires_grad_(),
}


@pytest.fixture
def layer():
    return quantize(nn.Linear(64, 70))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_reads_as_its_values(layer, dtype, mode):
    layer, x = layer.to(dtype), torch.randn(3, 64).to(dtype)
    assert isinstance(layer.weight, QuantizedWeight) and isinstance(layer.weight, torch.Tensor)
    values = layer.weight.dequantize().to(dtype)
    with mode():
        for name, read in READS.items():
            assert_close(read(layer.weight, x), read(values, x), rtol=0, atol=0, msg=name)
        assert torch.equal(
            KernelLoader().load("quantized_linear")(x, layer.weight, layer.bias), layer(x)
        )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_any_view_is_refused(layer, view, mode):
    before = layer.weight.dequantize()
    with mode():
        for write in WRITES:
            with pytest.raises(RuntimeError, match="cannot be changed"):
                write(VIEWS[view](layer))
        with pytest.raises(ValueError, match="read-only"):
            VIEWS[view](layer).numpy()[...] = 0
    assert torch.equal(layer.weight, before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "replace",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(70, 64))),
        lambda layer: setattr(layer, "weight", quantize(nn.Linear(64, 70)).weight),
        lambda layer: setattr(layer, "weight", layer.weight[:32]),
        lambda layer: layer.register_parameter("weight", nn.Parameter(torch.ones(70, 64))),
        lambda layer: delattr(layer, "weight"),
        lambda layer: layer.reset_parameters(),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrizations.weight_norm(layer),
        lambda layer: torch.optim.SGD([layer.weight], 0.1),
        lambda layer: layer.weight[:8].requires_grad_(),
    ],
)
def test_replacing_it_or_training_it_in_blocks_is_refused(layer, replace):
    x = torch.randn(3, 64)
    before = layer(x)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        replace(layer)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "origin", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("unfreeze", UNFREEZES)
def test_an_unfrozen_layer_trains_as_a_float_one(layer, unfreeze, origin):
    model, stock, x = origin(nn.Sequential(layer)), nn.Linear(64, 70), torch.randn(3, 64)
    stock.load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias})
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, stock)]
    earlier = model.double()[0].weight
    UNFREEZES[unfreeze](model)
    for each, optimizer in zip((model, stock.double()), optimizers, strict=True):
        each(x.double()).square().sum().backward()
        optimizer.step()
    assert type(model[0]) is nn.Linear
    assert_close(model[0].state_dict(), stock.state_dict())
    assert_close((earlier.grad, earlier + 0), (stock.weight.grad, stock.weight + 0))


def test_tied_layers_unfreeze_together_and_a_copy_alone():
    model = nn.Sequential(nn.Embedding(70, 64), nn.Linear(64, 70))
    model[1].weight = model[0].weight
    quantize(model).requires_grad_(False)
    for copied in (copy.deepcopy(model[1]), copy.copy(model[1])):
        assert type(copied.requires_grad_()) is nn.Linear and type(model[1]) is QuantizedLinear
    model[1].requires_grad_()
    assert type(model[0]) is nn.Embedding and model[0].weight is model[1].weight


def test_a_cast_of_each_parameter_casts_the_layer(layer):
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)
    assert layer.weight.dtype == next(layer.parameters()).dtype == torch.bfloat16
    assert layer.type(torch.float32)(torch.ones(64)).dtype == layer.weight.dtype == torch.float32


def test_a_functional_call_uses_the_weight_that_it_is_given(layer):
    x, weight = torch.randn(3, 64), torch.randn(70, 64, requires_grad=True)
    before = layer(x)
    out = torch.func.functional_call(layer, {"weight": weight}, x)
    assert_close(out, F.linear(x, weight, layer.bias))
    assert_close(torch.autograd.grad(out.sum(), weight)[0], x.sum(0).expand(70, 64))
    own = {name: parameter.detach() for name, parameter in layer.named_parameters()}
    assert torch.equal(torch.func.functional_call(layer, own, x), before)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "run", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)]
)
def test_an_autograd_function_can_save_it(layer, run):
    class InChunks(torch.autograd.Function):  # as the losses of trl are
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            out = x.new_empty(len(x), len(weight))
            for start in (0, 32, 64):
                rows = slice(start, start + 32)
                torch.mm(x, weight[rows].to(x.dtype).t(), out=out[:, rows])
            return out

        @staticmethod
        def backward(ctx, grad):
            assert ctx.needs_input_grad == (True, False)
            return grad @ ctx.saved_tensors[0], None

    x, values = torch.randn(3, 64, requires_grad=True), layer.weight.dequantize()
    out = run(lambda x: InChunks.apply(x, layer.weight), x)
    assert_close(out, x @ values.T)
    assert_close(torch.autograd.grad(out.sum(), x)[0], values.sum(0).expand(3, 64))


def test_compiled_code_reads_it_in_one_graph(layer):
    def reads(x):
        return layer(x.to(layer.weight.dtype)) + x @ layer.weight.T + F.linear(x, layer.weight)

    x = torch.randn(3, 64)
    assert_close(torch.compile(reads, fullgraph=True, backend="eager")(x), reads(x))


def test_a_model_exports_and_a_functional_call_compiles(layer):
    x, weight = torch.randn(3, 64), torch.randn(70, 64)
    assert torch.equal(torch.export.export(nn.Sequential(layer), (x,)).module()(x), layer(x))
    compiled = torch.compile(torch.func.functional_call, backend="eager")
    assert_close(compiled(layer, {"weight": weight}, x), F.linear(x, weight, layer.bias))


def test_a_dropped_layer_is_freed_at_once():
    layer = QuantizedLinear.from_linear(nn.Linear(64, 32))
    alive = weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert alive() is None
    finally:
        gc.enable()
