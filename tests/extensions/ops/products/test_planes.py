"""A GPU's packing of a weight, on a CPU that is told to use it."""

import copy
import pickle

import pytest
import torch

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.shared.blocks import planes
from kernel_loader.extensions.shared.blocks import weight as weight_module
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.samples import random_weight
from kernel_loader.nn import QuantizedLinear
from tests.support.planes import in_planes

DRAW = Draw(0, torch.float32)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "blocks"), [(70, 3), (32, 2), (1, 1), (0, 1), (3, 0)])
def test_repacking_keeps_every_bit(format, outputs, blocks, monkeypatch):
    monkeypatch.setattr(weight_module, "_SLAB_VALUES", 1)
    weight = random_weight(DRAW, format, outputs, blocks * FORMATS[format].values)
    with in_planes():
        moved, read = weight.to("cpu"), QuantizedWeight.from_gguf(weight.to_gguf(), format)
    assert planes.is_planes(moved._packed)
    assert torch.equal(moved._packed, read._packed)
    assert torch.equal(moved.to_gguf(), weight.to_gguf())
    assert torch.equal(moved.dequantize(), weight.dequantize())
    assert torch.equal(moved.to("cpu")._packed, weight._packed)
    ids = torch.arange(outputs).flip(0)
    look_up = KernelLoader().load("quantized_embedding_reference")
    assert torch.equal(look_up(ids, moved), weight.dequantize()[ids])


@pytest.mark.parametrize("format", FORMATS)
def test_planes_take_at_most_3_percent_more(format):
    assert planes.layout_of(format, 2048).stride <= 1.03 * FORMATS[format].size * (
        2048 // FORMATS[format].values
    )


def test_what_is_stored_does_not_depend_on_the_packing():
    layer, x = QuantizedLinear(random_weight(DRAW, "q5_k", 70, 256), DRAW(70)), DRAW(3, 256)
    expected, state = layer(x), layer.state_dict()
    with in_planes():
        moved = copy.copy(layer).to("cpu")
        empty = QuantizedLinear.from_linear(torch.nn.Linear(256, 70)).to("meta")
        empty.to_empty(device="cpu").load_state_dict(state)
        others = [moved, empty, copy.deepcopy(moved), pickle.loads(pickle.dumps(layer))]
        assert all(planes.is_planes(other._packed) for other in others)
        assert torch.equal(moved.weight[32:].to_gguf(), state["weight"][32:])
        stored = [(pickle.dumps(other), other.state_dict()) for other in others]
    for pickled, other_state in stored:
        assert state["weight"].numpy().tobytes() in pickled
        assert all(torch.equal(other_state[name], state[name]) for name in state)
        assert torch.equal(pickle.loads(pickled)(x), expected)
    assert torch.equal(moved.to("cpu")(x), expected)


def test_a_layer_repacks_a_buffer_that_was_moved_behind_its_back():
    layer, x = QuantizedLinear(random_weight(DRAW, "q4_0", 40, 64)), DRAW(3, 64)
    expected = layer(x)
    layer._buffers["_packed"] = layer._blocks()._packed_as(in_planes=True)._packed
    with torch.inference_mode():
        assert torch.equal(layer(x), expected)
    assert not planes.is_planes(layer._packed)
    assert not layer._packed.is_inference()
