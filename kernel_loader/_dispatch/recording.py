"""`record_calls`: which extensions served, and why not others."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from kernel_loader.extensions.core.refusal import reason_table

active: list["Calls"] = []
on_start: list[Callable[[], None]] = []


class Calls:
    """`counts` maps each extension's name to the eager calls that it served."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._passed_over: dict[str, dict[str, None]] = {}
        self._lock = threading.Lock()

    def _add(self, name: str, passed_over: Mapping[str, str]) -> None:
        with self._lock:
            self.counts[name] += 1
            reasons = self._passed_over.setdefault(name, {})
            reasons.update(
                {f"not {other}: {reason}": None for other, reason in passed_over.items()}
            )

    def __str__(self) -> str:
        with self._lock:
            rows = {
                name: [f"{count} call{'s' * (count != 1)}", *self._passed_over[name]]
                for name, count in self.counts.most_common()
            }
        return "\n".join(line[2:] for line in reason_table(rows)) or "no calls"

    __repr__ = __str__


@contextlib.contextmanager
def record_calls() -> Iterator[Calls]:
    """Count the eager calls that each extension serves during the block, on any thread."""
    calls = Calls()
    active.append(calls)
    try:
        for start in on_start:
            start()
        yield calls
    finally:
        active.remove(calls)
