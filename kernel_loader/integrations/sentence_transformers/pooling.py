"""Whether `encode` hands its caller anything of the encoder's padded positions."""

from typing import Any

from torch.nn import Module

from kernel_loader._patching.products import has_own_hooks, stock_class
from kernel_loader.integrations.transformers.padding.encoders import is_bare_encoder

_POOLED = "sentence_embedding"
_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")
_BY_THE_MASK = {"cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"}


def encoder_of(model: Module) -> Module | None:
    """That of a `SentenceTransformer` which starts with one whose padding could be skipped."""
    first: Any = next(model.children(), None)
    if _own_name(model) != "SentenceTransformer" or _own_name(first) != "Transformer":
        return None
    encoder: Module | None = first._modules.get("model")
    return encoder if encoder is not None and is_bare_encoder(encoder) else None


def reader_of_padding(model: Any) -> str | None:
    """What may see those positions, in a model that has such an encoder."""
    first, *others = model.children()
    if any(map(has_own_hooks, (model, first, *others))):
        return "one of its modules has a hook, or a forward of its own"
    if getattr(first, "module_output_name", None) != "token_embeddings":
        return "its encoder's output is not pooled"
    if not others or not _pools_by_the_mask(others[0]):
        return "its second module does not pool by the mask"
    for module in others[1:]:
        reads_pooled = getattr(module, "module_input_name", _POOLED) == _POOLED
        if not (reads_pooled and _own_name(module) in _AFTER_POOLING):
            return f"{type(module).__name__} may read it"
    return None


def _pools_by_the_mask(module: Module) -> bool:
    modes = getattr(module, "pooling_mode", "")
    modes = (modes,) if isinstance(modes, str) else modes
    return _own_name(module) == "Pooling" and _BY_THE_MASK.issuperset(modes)


def _own_name(module: Module | None) -> str | None:
    """Its class's, if the library defines both that and its `forward`."""
    kind = stock_class(type(module))
    files = kind.__module__, getattr(kind, "forward", kind).__module__
    return kind.__name__ if all(f.startswith("sentence_transformers.") for f in files) else None
