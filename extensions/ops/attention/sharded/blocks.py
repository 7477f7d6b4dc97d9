"""Attention from a rank's queries, one block of keys at a time, and its gradient.

A number for each query and head, such as a peak, is kept as `(B, S, H, 1)`.

Any backend can serve a block by the public call. Ours do better in training, since their launches
have a `_SavedSoftmax`, which reads and writes what forward saves for backward. Given the softmax of
whole rows, a backward launch returns one block's share of the gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kernel_loader.extensions.ops.attention import reference
from kernel_loader.extensions.ops.attention.dense import Geometry
from kernel_loader.extensions.ops.attention.sharded.schedule import Block


class Softmax(NamedTuple):
    """A score's weight is `exp(score - peak) * norm`. In the lse, a large peak hides the norm."""

    out: Tensor
    peak: Tensor
    norm: Tensor

    def lse(self) -> Tensor:
        return (self.peak - self.norm.log()).masked_fill(self.norm == 0, -torch.inf).float()

    def weight(self, logit: Tensor) -> Tensor:
        return (logit - self.peak).exp().to(self.norm.dtype) * self.norm


class Forward:
    """Merges the blocks' results in float32, or in float64 for such inputs."""

    def __init__(
        self,
        kernel: Any,
        options: dict[str, Any],
        q: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        training: bool,
    ) -> None:
        self._kernel, self._options, self._q, self._training = kernel, options, q, training
        wide = torch.promote_types(q.dtype, torch.float32)
        self._out = q.new_zeros(*q.shape[:3], value_dim, dtype=wide)
        exact = torch.float64 if q.is_cpu or q.is_cuda else wide  # a kernel needs its peaks back
        self._peak = q.new_full((*q.shape[:3], 1), -torch.inf, dtype=exact)
        if sinks is not None:
            self._peak.copy_(sinks[:, None].to(wide))
        self._total = (self._peak - _finite(self._peak)).exp().to(wide)

    def add(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> None:
        for rows, keys, options in blocks:
            inputs = self._q[:, rows], k[:, keys], v[:, keys]
            block = _call(self._kernel, inputs, self._options | options, self._training).forward()
            peak, wide = self._peak[:, rows], self._out.dtype
            new_peak = torch.maximum(peak, block.peak)
            shift = _finite(new_peak)
            shrink = (peak - shift).exp().to(wide)
            weight = (block.peak - shift).exp().to(wide) / block.norm
            self._out[:, rows].mul_(shrink).addcmul_(block.out, weight)
            self._total[:, rows].mul_(shrink).add_(weight)
            peak.copy_(new_peak)

    def finish(self) -> Softmax:
        norm = self._total.reciprocal().masked_fill(self._total == 0, 0)
        return Softmax(self._out.mul_(norm), _finite(self._peak), norm)


class Backward:
    """Sums the blocks' gradients as widely as `Forward` merged their results."""

    def __init__(
        self,
        kernel: Any,
        options: dict[str, Any],
        q: Tensor,
        softmax: Softmax,
        grad_out: Tensor,
        grad_lse: Tensor,
    ) -> None:
        self._kernel, self._options, self._q, self._softmax = kernel, options, q, softmax
        self._grad_out, self._grad_lse = grad_out, grad_lse
        self.grad_q = softmax.out.new_zeros(q.shape)

    def add(
        self, blocks: Sequence[Block], k: Tensor, v: Tensor, grad_k: Tensor, grad_v: Tensor
    ) -> None:
        for rows, keys, options in blocks:
            inputs = self._q[:, rows], k[:, keys], v[:, keys]
            call = _call(self._kernel, inputs, self._options | options, training=True)
            whole = Softmax(*(x[:, rows] for x in self._softmax))
            found = call.backward(whole, self._grad_out[:, rows], self._grad_lse[:, rows])
            sums = (self.grad_q[:, rows], grad_k[:, keys], grad_v[:, keys])
            for total, gradient in zip(sums, found, strict=True):
                total.add_(gradient)

    def grad_sinks(self, sinks: Tensor) -> Tensor:
        out = self._softmax.out
        delta = (self._grad_out * out).sum(-1, keepdim=True)
        shares = self._softmax.weight(sinks[:, None].to(out.dtype)) * (self._grad_lse - delta)
        return shares.sum((0, 1, 3)).to(sinks.dtype)


class _PublicCall(NamedTuple):
    kernel: Any
    inputs: Sequence[Tensor]
    options: dict[str, Any]

    def forward(self) -> Softmax:
        out, lse = self._attend()
        peak = lse.detach().mT[..., None]
        return Softmax(out.detach(), peak, torch.ones_like(peak))

    def backward(self, whole: Softmax, grad_out: Tensor, grad_lse: Tensor) -> Sequence[Tensor]:
        """Keeping each block's graph would keep an output for each, so it is computed again."""
        out, lse = self._attend()
        weight = whole.weight(lse.mT[..., None])
        pull = ((out - whole.out) * grad_out).sum(-1, keepdim=True) + grad_lse
        seeds = (weight * grad_out).to(out.dtype), (weight * pull)[..., 0].mT.to(lse.dtype)
        return torch.autograd.grad((out, lse), self.inputs, seeds, materialize_grads=True)

    def _attend(self) -> tuple[Tensor, Tensor]:
        """The graph is short-lived, so the caller's hooks, which might offload it, are kept off."""
        kernel, (q, k, v), options = self
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            if q.dtype == torch.float64 and (
                kernel.select(q, k, v, **options, return_lse=True) == "flash_attention_reference"
            ):  # the op's float32 lse would round the merged result
                geometry = Geometry(q.shape[1], k.shape[1], q.device)
                return reference.attend(q, k, v, geometry, **options, lse_dtype=q.dtype)
            out, lse = kernel(q, k, v, **options, return_lse=True)
        return out, lse


class _Launches(NamedTuple):
    route: Any
    inputs: dict[str, Any]  # of the forward launch
    saved_softmax: Any

    def forward(self) -> Softmax:
        self.route.tally()
        out, lse, saved = self.route.launcher.kernels.forward(**self.inputs)
        out, peak, norm = self.saved_softmax.read(out, saved)
        lse = lse.mT[..., None]
        has_weight = lse.isfinite()  # kernels differ in what they save for other rows
        return Softmax(out, peak.where(has_weight, lse), norm.where(has_weight, 1))

    def backward(self, whole: Softmax, grad_out: Tensor, grad_lse: Tensor) -> Sequence[Tensor]:
        found = self.route.launcher.kernels.backward(
            grad_out=grad_out,
            grad_lse=grad_lse[..., 0].mT,
            out=whole.out.to(grad_out.dtype).contiguous(),
            saved=self.saved_softmax.write(*whole),
            wants_mask=False,
            wants_sinks=False,
            **self.inputs,
        )
        return tuple(found[:3])


def _call(
    kernel: Any, inputs: Sequence[Tensor], options: dict[str, Any], training: bool
) -> _PublicCall | _Launches:
    """In training a backend may refuse, or round otherwise, so both passes ask alike."""
    inputs = [x.detach().requires_grad_(training) for x in inputs]
    if training:
        with torch.enable_grad():
            route = kernel.prepare(*inputs, **options, return_lse=True).route
        if route.launcher and hasattr(route.launcher.launches, "_SavedSoftmax"):
            named = route.launcher.inputs_for(*inputs, **options, return_lse=True)
            saved_softmax = route.launcher.launches._SavedSoftmax(**named)
            if saved_softmax.allows_blocks:
                return _Launches(route, named | {"training": True}, saved_softmax)
    return _PublicCall(kernel, inputs, options)


def _finite(peak: Tensor) -> Tensor:
    """A row that has seen no key must not subtract -inf from itself."""
    return peak.masked_fill(peak == -torch.inf, 0)
