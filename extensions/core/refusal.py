"""Why an extension does not serve, and the errors that carry such reasons."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Refusal(NamedTuple):
    """What was found and what is needed, with the mend if there is one."""

    reason: str
    fix: str | None = None
    broken: bool = False  # it should have worked, so the user is warned
    no_hardware: bool = False  # the machine has no device of its kind

    def __str__(self) -> str:
        return f"{self.reason}; fix: {self.fix}" if self.fix else self.reason


class RefusalError(RuntimeError):
    """Raised by `load()` to give a precise reason; any other exception counts as broken."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal


class NoKernelError(RuntimeError):
    """No extension can serve. `reasons` maps each extension's name to its reasons."""

    __module__ = "kernel_loader"  # the name that pickles and tracebacks hold

    def __init__(self, summary: str, reasons: Mapping[str, Sequence[object]] | None = None) -> None:
        self._summary = summary
        self.reasons = {name: tuple(map(str, found)) for name, found in (reasons or {}).items()}
        lines = [summary, *reason_table(self.reasons), "See also: python -m kernel_loader report"]
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._summary, self.reasons)


def reason_table(reasons: Mapping[str, Sequence[object]]) -> list[str]:
    """Each name once, with its reasons aligned beside it."""
    width = max(map(len, reasons), default=0)
    lines = []
    for name, found in reasons.items():
        for row, text in enumerate("\n".join(map(str, found)).splitlines()):
            lines.append(f"  {'' if row else name:{width}}  {text}")
    return lines


def refusal_from(error: BaseException, doing: str) -> Refusal:
    if isinstance(error, RefusalError):
        return error.refusal
    return Refusal(f"{doing} failed: {type(error).__name__}: {error}", broken=True)
