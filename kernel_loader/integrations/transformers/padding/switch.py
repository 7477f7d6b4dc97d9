"""Which models may skip their padding, and what `describe` says of that."""

from collections.abc import Iterator

from torch.nn import Module

from kernel_loader.integrations.transformers.model_class import (
    SKIPS_PADDING,
    unwrap_class_if_idle,
    wrap_class,
)
from kernel_loader.integrations.transformers.padding.encoders import is_classifier, obstacle
from kernel_loader.integrations.transformers.probing import is_tested

ROW = "the padding"


def switch_classifiers(model: Module) -> None:
    for classifier in filter(is_classifier, model.modules()):
        allow_skipping(classifier)


def allow_skipping(model: Module) -> None:
    """Not in a newer release, whose layers may have come to depend on a token's place."""
    if is_tested():
        vars(model)[SKIPS_PADDING] = True
        wrap_class(model)


def restore_padding(model: Module) -> None:
    for module in model.modules():
        if vars(module).pop(SKIPS_PADDING, False):
            unwrap_class_if_idle(module)


def classifier_rows(model: Module) -> Iterator[tuple[str, str]]:
    for classifier in filter(is_classifier, model.modules()):
        if SKIPS_PADDING in vars(classifier):
            yield ROW, padding_status("in inference", obstacle(classifier))


def padding_status(where: str, reason: str | None) -> str:
    return f"computed: {reason}" if reason else f"skipped {where} on a CPU, if there is enough"
