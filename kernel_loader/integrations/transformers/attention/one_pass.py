"""What the layers of one forward pass share, so that it is read or computed once."""

import threading
from typing import Any

from torch import Tensor

from kernel_loader._dispatch.mask_notes import layer_id
from kernel_loader.extensions.core.torch_private import version_of
from kernel_loader.extensions.core.waiting import is_capturing


class _Latest(threading.local):
    inputs: tuple[Tensor, ...] = ()  # kept, so that no other tensor gets their ids
    key: tuple[Any, ...] = ()
    layers: set[int]
    shared: dict[Any, Any]


_latest = _Latest()


def shared_by_layers(layer: Any, *inputs: Tensor) -> dict[Any, Any]:
    """A place for what follows from these inputs, which is empty at the start of each pass.

    A pass also starts when a layer comes round again. Tensors do not record every change, and a
    graph must capture the steps that its warm-up has already run.
    """
    versions = [(id(x), None if x.is_inference() else version_of(x)) for x in inputs]
    key = (id(getattr(layer, "config", None)), is_capturing(inputs[0].device), *versions)
    if key != _latest.key or layer_id(layer) in _latest.layers:
        _latest.inputs, _latest.key, _latest.layers, _latest.shared = inputs, key, set(), {}
    _latest.layers.add(layer_id(layer))
    return _latest.shared
