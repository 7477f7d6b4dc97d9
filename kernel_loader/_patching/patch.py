"""`patch` and `unpatch`."""

from collections.abc import Iterator
from typing import TypeVar

from torch.nn import Module

from kernel_loader._patching.classes import patch_layer, unpatch_layer
from kernel_loader._patching.libraries import libraries_of, models_of, rules_of
from kernel_loader._patching.replaying import switch_replay

Model = TypeVar("Model")


def patch(model: Model, *, fused_loss: bool = False, replay: bool | None = None) -> Model:
    """Run a module, or a pipeline's, on the loader's kernels. `describe` tells what that covers.

    Changes it in place and returns it. Layers that are not recognised are left alone. With
    `fused_loss`, a training step of a transformers model never holds the logits. `replay` is
    whether repeated passes run from a recording; None is wherever that is known to be safe.
    """
    roots = models_of(model).values()
    if not isinstance(fused_loss, bool):
        raise TypeError(f"fused_loss must be True or False, not {type(fused_loss).__name__}")
    check_replay(replay)
    if fused_loss and not any("transformers" in libraries_of(root) for root in roots):
        raise ValueError("fused_loss needs a model of transformers; use linear_cross_entropy")
    for root in roots:
        for layer in _children_first(root, set()):
            patch_layer(layer)
        switch_replay(root, replay)
        for rules in rules_of(root):
            rules.patch(root, fused_loss)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model. Quantized layers stay as they are."""
    for root in models_of(model).values():
        switch_replay(root, False)
        for rules in rules_of(root):
            rules.unpatch(root)
        for layer in root.modules():
            unpatch_layer(layer)
    return model


def check_replay(replay: object) -> None:
    if not (replay is None or isinstance(replay, bool)):
        raise TypeError(f"replay must be True, False or None, not {type(replay).__name__}")


def _children_first(module: Module, seen: set[int]) -> Iterator[Module]:
    if id(module) not in seen:
        seen.add(id(module))
        for child in module.children():
            yield from _children_first(child, seen)
        yield module
