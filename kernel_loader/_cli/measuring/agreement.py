"""Whether two implementations compute the same thing, so that timing them side by side is fair.

This catches another layout, mask or scale. Rounding is the business of `kernel-loader verify`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.checking.case import Arguments

_NORM_TOLERANCE = 0.1  # for results that depend on random numbers


class Outcome(NamedTuple):
    returned: list[Tensor]
    written: dict[str, Tensor]  # the arguments that the call changed
    random: bool


def observe(call: Callable[[], object], arguments: Arguments, device: torch.device) -> Outcome:
    """Run the call once."""
    inputs = {
        f"{name}[{position}]" if tensor is not value else name: tensor.detach()
        for name, value in arguments.items()
        for position, tensor in enumerate(tensors_in(value))
    }
    before, state = {name: _checksum(t) for name, t in inputs.items()}, _random_state(device)
    returned = [tensor.detach() for tensor in tensors_in(call())]
    written = {name: t for name, t in inputs.items() if _checksum(t) != before[name]}
    return Outcome(returned, written, _random_state(device) != state)


def disagreement(ours: Outcome, theirs: Outcome, dtype: str, least: float = 1e-4) -> str | None:
    pairs = [(n, t, theirs.written[n]) for n, t in ours.written.items() if n in theirs.written]
    if ours.returned:
        if len(ours.returned) != len(theirs.returned):
            return f"gave {len(theirs.returned)} tensors, not {len(ours.returned)}"
        results = enumerate(zip(ours.returned, theirs.returned, strict=True))
        pairs += [(f"result {position}", *pair) for position, pair in results]
    if not pairs:
        return "neither gave a result nor wrote to the same arguments"
    tolerance = max(least, 8 * torch.finfo(getattr(torch, dtype)).eps)
    for name, a, b in pairs:
        if a.shape != b.shape:
            return f"{name} has shape {tuple(b.shape)}, not {tuple(a.shape)}"
        if not a.is_floating_point():
            if not torch.equal(a, b.to(a.dtype)):
                return f"{name} differs"
            continue
        a, b = a.float(), b.float()
        if not a.sum().isfinite():  # such as the -inf of an empty row, which both must have
            same = ~a.isfinite() & ((a == b) | (a.isnan() & b.isnan()))
            a, b = a.masked_fill(same, 0), b.masked_fill(same, 0)
            if not (a.isfinite() & b.isfinite()).all():
                return f"{name} has NaN or infinity in other places"
        size = _norm(a)
        error = abs(_norm(b) - size) if ours.random else _norm(a - b)
        if not error <= size * (_NORM_TOLERANCE if ours.random else tolerance):
            return f"{name} differs by {error / max(size, 1e-30):.2g} of its norm"
    return None


def _norm(tensor: Tensor) -> float:
    return float(tensor.square().sum().sqrt())


def _checksum(tensor: Tensor) -> int:
    """Of the bits, so that neither NaN nor a small step hides a change."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(tensor.view(bits).sum(dtype=torch.int64 if bits == torch.uint8 else bits))


def _random_state(device: torch.device) -> list[object]:
    modules = [torch, getattr(torch, device.type, None)]
    getters = (getattr(module, "get_rng_state", None) for module in modules)
    return [getter().tolist() for getter in getters if getter]
