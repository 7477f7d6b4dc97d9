"""Sample calls of an op, for `verify`, `bench`, `tune` and the first-use check."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.rivals import eager_only

Arguments = dict[str, Any]
KERNEL_DTYPES = ("float32", "bfloat16", "float16")


class TooLarge(Exception):
    """A case would draw more elements than were allowed."""


class Draw:
    """Seeded tensors in one dtype on one device. Leaves torch's random state alone."""

    def __init__(
        self,
        seed: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        most: int | None = None,
    ) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype
        self.device = device
        self._left = math.inf if most is None else most

    def __call__(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = self._drawn(torch.randn, shape, dtype=torch.float32)
        return (values * std).to(dtype or self.dtype).to(self.device)

    def bools(self, *shape: int, true: float = 0.7) -> Tensor:
        return (self._drawn(torch.rand, shape) < true).to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return self._drawn(functools.partial(torch.randint, low, high), shape).to(self.device)

    def _drawn(self, make: Callable[..., Tensor], shape: tuple[int, ...], **options: Any) -> Tensor:
        self._left -= math.prod(shape)
        if self._left < 0:
            raise TooLarge
        return make(shape, generator=self.generator, device="cpu", **options)


@dataclass(frozen=True)
class Case:
    """One sample call, which `make` draws in each of `dtypes`.

    `make(draw)` gets its tensors from `draw(*shape, std=1.0, dtype=None)`, `draw.bools(*shape)` and
    `draw.integers(low, high, *shape)`. `grad` names the arguments to differentiate. Only `verify`
    runs an `extreme` case.
    """

    name: str
    make: Callable[[Draw], Arguments]  # every argument by its name
    grad: Sequence[str] = ()  # the arguments to differentiate when backward is checked
    dtypes: Sequence[str] = KERNEL_DTYPES
    extreme: bool = False  # not finite or not of unit variance: binds only our own code

    def arguments(
        self, dtype: str, device: torch.device | str = "cpu", most: int | None = None
    ) -> Arguments:
        """Raises TooLarge in place of drawing more than `most` elements."""
        return self.make(Draw(zlib.crc32(self.name.encode()), getattr(torch, dtype), device, most))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Benchmark:
    """One row of `kernel-loader bench`."""

    case: Case
    # Each takes the case's arguments, prepares untimed, and returns the call to time, whose result
    # has the op's own shape. The first is the baseline. By default, the op's reference.
    rivals: Mapping[str, Callable[..., Callable[[], Any]]] = field(default_factory=dict)
    group: str = "forward"  # rows of a group share a table and a geometric mean
    backward: bool = False  # time the gradients of `case.grad` as well
    flops: float | None = None  # useful arithmetic, for the share of the multiply-add peak
    elements_read: float | None = None  # of the case's dtype, for the share of read bandwidth
    elements_copied: float | None = None  # for the ratio to a copy of as many
    # Our own kernel on other arguments, by label, to show what an option costs.
    variants: Mapping[str, Case] = field(default_factory=dict)
    tolerance: float = 1e-4  # the least by which a rival may differ, as a share of the norm


@dataclass(frozen=True)
class GpuBenchmark(Benchmark):
    """A row of a GPU's size, which other devices are never given."""

    # Arguments that are cut to a new length on each call, each with its dimension.
    growing: Mapping[str, int] = field(default_factory=dict)


def benchmarks_for(rows: Sequence[Benchmark], device_type: str) -> list[Benchmark]:
    return [row for row in rows if device_type == "cuda" or not isinstance(row, GpuBenchmark)]


class Samples(NamedTuple):
    cases: Sequence[Case]
    # In plain torch, in its inputs' dtype. In float64 it is the truth; in the kernel's dtype it
    # sets the tolerance. One that shares no code with the reference checks that too.
    formula: Callable[..., Any]
    # Tiny cases with this call's features and options.
    probe: Callable[[Call], Case | tuple[Case, ...]] | None
    benchmarks: Sequence[Benchmark]
    # A value for each option that makes the result random, so that no formula can check it.
    random: Mapping[str, Any]


def complete_samples(
    reference: Callable[..., Any],
    cases: Sequence[Case] = (),
    formula: Callable[..., Any] | None = None,
    probe: Callable[[Call], Case | tuple[Case, ...]] | None = None,
    benchmarks: Sequence[Benchmark] | None = None,
    random: Mapping[str, Any] | None = None,
) -> Samples:
    """With no benchmarks given, each ordinary case is one, forward and with backward."""
    for case in cases:
        if not isinstance(case, Case):
            raise TypeError(f"cases must be of kernel_loader.testing.Case, not {case!r}")
    if benchmarks is None:
        ordinary = [case for case in cases if not case.extreme]
        benchmarks = [Benchmark(case) for case in ordinary]
        benchmarks += [Benchmark(c, group="backward", backward=True) for c in ordinary if c.grad]
    rows = [row if row.rivals else replace(row, rivals=eager_only(reference)) for row in benchmarks]
    return Samples(cases, formula or reference, probe, rows, random or {})
