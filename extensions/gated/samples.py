"""The cases of a gated activation."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.case import Arguments, Case, Draw
from kernel_loader.extensions.rowwise.samples import LAYOUTS, SIDE, SQUARE, Layout, not_finite

_INPUTS = ("gate", "up")


def gated_case(name: str, layout: Layout, **options: Any) -> Case:
    return Case(name, lambda draw: {"gate": layout(draw), "up": layout(draw), **options}, _INPUTS)


def gated_cases(prefix: str = "", layouts: bool = True, **options: Any) -> tuple[Case, ...]:
    def halves(draw: Draw) -> Arguments:
        return dict(zip(_INPUTS, draw(2, 9, 150).chunk(2, -1), strict=True)) | options

    def extreme(name: str, layout: Layout, grad: tuple[str, ...] = _INPUTS) -> Case:
        def make(draw: Draw) -> Arguments:
            gate = layout(draw)
            return {"gate": gate, "up": draw(*gate.shape), **options}

        return Case(prefix + name, make, grad, extreme=True)

    chosen = LAYOUTS if layouts else {}
    return (
        *(gated_case(prefix + name, layout, **options) for name, layout in chosen.items()),
        Case(prefix + "halves_of_one_tensor", halves, _INPUTS),
        extreme("sweep", _sweep),
        extreme("saturated", lambda draw: draw(3, 50, std=300)),
        extreme("tiny", lambda draw: draw(3, 50, std=1e-3)),
        extreme("not_finite", not_finite, grad=()),
    )


def gated_probe(**options: Any) -> Case:
    return gated_case("probe", lambda draw: draw(3, 5, 32), **options)


def benchmark_case(suffix: str = "", **options: Any) -> Case:
    return gated_case(SQUARE + suffix, lambda draw: draw(SIDE, SIDE), **options)


def _sweep(draw: Draw) -> Tensor:
    return torch.linspace(-15, 3, 2000, dtype=torch.float32).to(draw.dtype).to(draw.device)
