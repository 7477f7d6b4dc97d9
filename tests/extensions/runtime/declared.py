"""A small op, declared as another package would declare it."""

from collections import Counter
from types import SimpleNamespace

import torch
from torch import Tensor

from kernel_loader import KernelLoader, Op, _Extension
from kernel_loader.testing import Case


def formula(x: Tensor, y: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    return alpha * x * x if y is None else alpha * x * x + y


def forward(x, y, alpha, out):
    out.copy_(formula(x, y, alpha))


def backward(grad_out, x, alpha, grad_x, grad_y):
    grad_x.copy_(2 * alpha * x * grad_out)
    if grad_y is not None:
        grad_y.copy_(grad_out)


CASES = [
    Case("alone", lambda draw: {"x": draw(3, 8)}, ["x"]),
    Case("all", lambda draw: {"x": draw(8, 3).t(), "y": draw(3, 8), "alpha": 0.5}, ["x", "y"]),
]


def backend(name, loaded, **members):
    return type(name, (_Extension,), {"name": name, "load": lambda self: loaded, **members})


def declare(*backends, cases=CASES, forward=forward, backward=backward, settings=None, **limits):
    """Registers the op "square". Its `runs` count the checks and the launches."""
    runs = Counter()

    def counted(x, y, alpha, out):
        runs["forward"] += 1
        forward(x, y, alpha, out)

    launches = SimpleNamespace(forward=counted, backward=backward)
    limits = {"dtypes": ("float32",), "devices": ("cpu",)} | limits
    op = Op("square", backends or [backend("square_mine", launches, **limits)], **settings or {})
    op.reference(formula)
    op.outputs("out")(lambda x: torch.empty_like(x))
    op.samples(cases)
    op.runs = runs

    @op.check
    def check(x, y):
        if not torch.compiler.is_compiling():
            runs["check"] += 1
        if y is not None and y.shape != x.shape:
            raise ValueError(f"y has shape {tuple(y.shape)}, but x has {tuple(x.shape)}")
        return Op.Facts(limits={"widths": x.shape[-1]})

    return KernelLoader.register_extension(op)


def load(name="square", **settings):
    return KernelLoader(**settings).load(name)
