"""What `patch` and `describe` do for sentence-transformers, beyond the rules for transformers."""

import functools
from collections.abc import Iterator
from typing import Any

from sentence_transformers import SentenceTransformer
from torch.nn import Module

from kernel_loader._patching.libraries import Rules
from kernel_loader.integrations.sentence_transformers.pooling import encoder_of, reader_of_padding
from kernel_loader.integrations.transformers.model_class import SKIPS_PADDING
from kernel_loader.integrations.transformers.padding import switch
from kernel_loader.integrations.transformers.padding.encoders import obstacle
from kernel_loader.integrations.transformers.padding.packing import padding_unread

_WITHOUT_PADDING = ("sentence_embedding", "token_embeddings")  # the latter are cut by the mask


class _Rules(Rules):
    """transformers' rules undo the switch."""

    def patch(self, model: Module, fused_loss: bool) -> None:
        for encoder in map(encoder_of, model.modules()):
            if encoder is not None and _watch_encode():
                switch.allow_skipping(encoder)

    def before_unpickling(self) -> None:
        _watch_encode()

    def other_rows(self, model: Module) -> Iterator[tuple[str, str]]:
        for module in model.modules():
            if (encoder := _switched_encoder(module)) is not None:
                reason = reader_of_padding(module) or obstacle(encoder)
                yield switch.ROW, switch.padding_status("in encode", reason)


def _switched_encoder(model: Module) -> Module | None:
    encoder = encoder_of(model)
    return encoder if encoder is not None and SKIPS_PADDING in vars(encoder) else None


@functools.cache
def _watch_encode() -> bool:
    """Wraps the loop over batches that `encode` runs. False in a release that lacks it."""
    if (stock := getattr(SentenceTransformer, "_inference", None)) is None:
        return False

    @functools.wraps(stock)
    def inference(self: Any, /, *args: Any, **keywords: Any) -> Any:
        encoder = _switched_encoder(self)
        is_pooled = keywords.get("output_value") in _WITHOUT_PADDING
        if encoder is None or not is_pooled or reader_of_padding(self):
            return stock(self, *args, **keywords)
        with padding_unread(encoder):
            return stock(self, *args, **keywords)

    SentenceTransformer._inference = inference
    return True


RULES = _Rules()
