"""Sample inputs of an op, for the conformance suite, `verify`, `bench` and the self-check.

Each op's `cases` module has:

- `textbook(**arguments)`: the op's formula in plain torch, in its inputs' dtype, sharing no code
  with any backend. In float64 it is the truth; in the kernel's dtype it sets the tolerance.
- `CASES`: a sequence of `Case`.
- `probe(call)`, optionally: a tiny `Case` with that call's features, for the self-check.
"""

import importlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]
KERNEL_DTYPES = ("float32", "bfloat16", "float16")


class Draw:
    """Seeded tensors in one dtype on one device. Leaves torch's random state alone."""

    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype
        self.device = device

    def __call__(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return (values * std).to(dtype or self.dtype).to(self.device)

    def bools(self, *shape: int, true: float = 0.7) -> Tensor:
        return (torch.rand(shape, generator=self.generator, device="cpu") < true).to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        values = torch.randint(low, high, shape, generator=self.generator, device="cpu")
        return values.to(self.device)


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[Draw], Arguments]  # every argument by its name
    grad: Sequence[str] = ()  # the arguments to differentiate when backward is checked
    dtypes: Sequence[str] = KERNEL_DTYPES
    extreme: bool = False  # not finite or not of unit variance: binds only our own code

    def arguments(self, dtype: str, device: torch.device | str = "cpu") -> Arguments:
        return self.make(Draw(zlib.crc32(self.name.encode()), getattr(torch, dtype), device))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Benchmark:
    """One row of `kernel-loader bench`; an op lists them as BENCHMARKS in `benchmarks`."""

    case: Case
    # Each takes the case's arguments, prepares untimed, and returns the call to time, whose result
    # has the op's own shape. The first is the baseline.
    rivals: Mapping[str, Callable[..., Callable[[], Any]]]
    group: str = "forward"  # rows of a group share a table and a geometric mean
    backward: bool = False  # time the gradients of `case.grad` as well
    flops: float | None = None  # useful arithmetic, for the share of the multiply-add peak
    elements_read: float | None = None  # of the case's dtype, for the share of read bandwidth
    elements_copied: float | None = None  # for the ratio to a copy of as many
    # Our own kernel on other arguments, by label, to show what an option costs.
    variants: Mapping[str, Case] = field(default_factory=dict)


def cases_of(op: str) -> ModuleType:
    return importlib.import_module(f"kernel_loader.extensions.{op}.cases")
