"""Laying out text for a terminal of 80 columns."""

import itertools
import os
import sys
import textwrap
from collections.abc import Sequence

WIDTH = 80
_COLOURS = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def columns(lines: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Aligned cells: the first `left` of each line to the left, and the rest to the right."""
    widths = [max(map(len, cells)) for cells in itertools.zip_longest(*lines, fillvalue="")]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(line)
        ).rstrip()
        for line in lines
    ]


def wrapped(start: str, text: str, indent: int | None = None) -> list[str]:
    """`text` after `start`, with later lines indented. A path or a command's word stays whole."""
    later = " " * (len(start) if indent is None else indent)
    lines: list[str] = []
    for paragraph in text.splitlines():
        lines += textwrap.wrap(
            paragraph,
            WIDTH,
            initial_indent=later if lines else start,
            subsequent_indent=later,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines or [start.rstrip()]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def wants_colour() -> bool:
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def painted(text: str, colour: str | None) -> str:
    return f"\033[{_COLOURS[colour]}m{text}\033[0m" if colour else text
