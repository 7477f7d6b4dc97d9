"""Keys and values that a layer would expand from its whole cache, left as they are cached."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader.integrations.transformers.attention.keywords import OF_PACKED_CALLS


class Latent(NamedTuple):
    """It stands for both the keys and the values, on their way to our attention function."""

    cached: tuple[Tensor, Tensor]  # the latents and the keys' rotated part, each (B, 1, S, D)
    weight: Any
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A layer may ask for the number of keys."""
        return None, None, self.cached[0].shape[2], None

    def suits(self, query: Tensor, dropout: float, others: dict[str, Any]) -> bool:
        if dropout or others.get("output_attentions") or not OF_PACKED_CALLS.isdisjoint(others):
            return False
        tensors = (*self.cached, *([self.weight] if isinstance(self.weight, Tensor) else ()))
        is_alike = all(x.dtype is query.dtype and x.is_cpu for x in tensors)
        return is_alike and query.shape[0] == self.cached[0].shape[0]

    def attend(
        self, q: Tensor, latent: Tensor, rope: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        """With the layout and the options of `flash_attention`."""
        lengths = options.get("seq_len_info_kv")
        out: Tensor = kernel("latent_attention")(
            q, latent.squeeze(2), rope.squeeze(2), self.weight, attn_mask=mask,
            cu_seqlens=None if lengths is None else lengths.cu_seqlens,
            **{name: options[name] for name in ("scale", "causal", "window", "sinks")},
        )  # fmt: skip
        return out
