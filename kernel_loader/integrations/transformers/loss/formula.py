"""Logits as a formula in the head's inputs, and their loss, taken a chunk of tokens at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.ops.losses.formulas import chunk_tokens, scaled_and_capped
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight


class Product(NamedTuple):
    """`scale * (hidden @ weight.T + bias)`, computed in `dtype`."""

    hidden: Tensor
    weight: Tensor | QuantizedWeight
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0

    def lowered(self) -> "Product":
        """Cast as autocast would have, when the head was called."""
        hidden, weight, bias = (
            x.to(self.dtype) if isinstance(x, Tensor) else x
            for x in (self.hidden, self.weight, self.bias)
        )
        return self._replace(hidden=hidden, weight=weight, bias=bias)  # type: ignore[arg-type]


class Formula(NamedTuple):
    """The sum of the products; with a cap, `cap * tanh(sum)`. An adapter adds a product."""

    products: tuple[Product, ...]
    cap: float | None = None

    @property
    def needs_gradient(self) -> bool:
        return any(isinstance(x, Tensor) and x.requires_grad for p in self.products for x in p)

    def times(self, factor: float) -> "Formula":
        if self.cap is not None:
            return self._replace(cap=self.cap * factor)
        return Formula(tuple(p._replace(scale=p.scale * factor) for p in self.products))

    def with_rows(self, pick: Callable[[Tensor], Tensor]) -> "Formula":
        products = tuple(p._replace(hidden=pick(p.hidden)) for p in self.products)
        return self._replace(products=products)

    def loss(self, target: Tensor, **options: Any) -> Tensor:
        """Of a matrix of logits. The options are those of `cross_entropy`."""
        products, softcap = [p.lowered() for p in self.products], None
        if self.cap is not None:  # the op divides by its cap, and tanh is odd
            products = [p._replace(scale=p.scale * self.cap) for p in products]
            softcap = abs(self.cap)
        hidden, weight, bias, _, scale = products[0]
        with without_autocast(hidden.device.type):
            if len(products) > 1 or not isinstance(weight, Tensor):
                return _loss_by_chunks(products, softcap, target, **options)
            loss: Tensor = kernel("linear_cross_entropy")(
                hidden, weight, target, bias=bias, softcap=softcap, logit_scale=scale, **options
            )
        return loss


def _loss_by_chunks(
    products: list[Product], softcap: float | None, target: Tensor, reduction: str, **options: Any
) -> Tensor:
    """For what the op does not take. Backward computes each chunk's logits again.

    Joining an adapter's matrix to the head's would suit the op, but cost a copy of that frozen
    weight and a gradient for it.
    """

    def losses_of(classes: Tensor, *rows: Tensor) -> Any:
        logits = functools.reduce(torch.add, map(_multiplied, products, rows))
        capped = scaled_and_capped(logits, 1.0, softcap)
        return kernel("cross_entropy")(capped, classes, reduction="none", **options)

    step = chunk_tokens(products[0].weight.shape[0], target.device)
    chunks = zip(target.split(step), *(p.hidden.split(step) for p in products), strict=True)
    losses = torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    if reduction == "none":
        return losses
    counted: Tensor = target != options["ignore_index"]
    total = losses.where(counted, 0).sum()  # so that a mean over no token has a gradient of zero
    return total / counted.sum() if reduction == "mean" else total


def _multiplied(product: Product, rows: Tensor) -> Tensor:
    op = "linear" if isinstance(product.weight, Tensor) else "quantized_linear"
    logits: Tensor = kernel(op)(rows, product.weight, product.bias)
    return logits if product.scale == 1 else logits * product.scale
