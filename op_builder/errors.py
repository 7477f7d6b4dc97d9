"""Why a library could not be had, and the builder's one way of speaking."""

import contextlib
import sys


class BuildError(RuntimeError):
    """A library cannot be built or opened. `broken` is False where that is by design."""

    def __init__(self, reason: str, fix: str | None = None, broken: bool = True) -> None:
        super().__init__(reason, fix, broken)
        self.reason, self.fix, self.broken = reason, fix, broken

    def __str__(self) -> str:
        return f"{self.reason}; fix: {self.fix}" if self.fix else self.reason


class CannotCompileError(BuildError):
    """No build was tried: there is no compiler, or compiling is switched off."""


class CompileError(BuildError):
    """The compiler ran and failed. `output` is all that it printed."""

    output = ""


class IsaRefusedError(BuildError):
    """The compiler works, but is too old for this instruction set."""


def announce(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is absent or closed
        sys.stderr.write(f"kernel-loader: {message}\n")
        sys.stderr.flush()
