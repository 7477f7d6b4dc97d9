"""Choosing rows from the ops' benchmarks."""

from collections.abc import Sequence
from typing import NamedTuple

from kernel_loader._dispatch.loader import resolve
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.checking.case import Benchmark, benchmarks_for


class Row(NamedTuple):
    loaded: str  # the op or extension to load
    op: str
    benchmark: Benchmark
    dtype: str

    @property
    def table(self) -> tuple[str, str, str]:
        return self.loaded, self.benchmark.group, self.dtype

    def __str__(self) -> str:
        return f"{' '.join(self.table)}: {self.benchmark.case}"


def benchmarks_of(op: str, device_type: str = "cpu") -> Sequence[Benchmark]:
    declared = REGISTRY.declaration(op)
    return benchmarks_for(declared._samples().benchmarks, device_type) if declared else ()


def benchmarked_ops() -> list[str]:
    return [op for op in REGISTRY.declarations() if benchmarks_of(op)]


def select_rows(
    names: Sequence[str],
    groups: Sequence[str] | None = None,
    parts: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    device_type: str = "cpu",
) -> list[Row]:
    """The rows that pass every filter, with those of one table together."""
    offered: list[Row] = []
    for name in dict.fromkeys(names):
        op = resolve(name)[0]
        if not (benchmarks := benchmarks_of(op, device_type)):
            raise ValueError(f"{name} has no benchmarks; these do: {', '.join(benchmarked_ops())}")
        offered += [Row(name, op, b, dtype) for b in benchmarks for dtype in b.case.dtypes]
    known = dict.fromkeys(row.benchmark.group for row in offered)
    for group in groups or ():
        if group not in known:
            raise ValueError(f"there is no group {group!r}; choose from {', '.join(known)}")
    rows = [
        row
        for row in offered
        if (not groups or row.benchmark.group in groups)
        and (not parts or any(part.lower() in row.benchmark.case.name.lower() for part in parts))
        and (not dtypes or row.dtype in dtypes)
    ]
    if not rows:
        raise ValueError("no row passes these filters; --list without them names every row")
    tables = list(dict.fromkeys(row.table for row in rows))
    return sorted(rows, key=lambda row: tables.index(row.table))
