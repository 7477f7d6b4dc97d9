"""The base class of extensions that are compiled from C or C++."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernel_loader.extensions.base_extension import _Extension
from kernel_loader.extensions.machine import Machine
from kernel_loader.extensions.refusal import Refusal, RefusalError
from kernel_loader.op_builder import jit
from kernel_loader.op_builder.errors import BuildError
from kernel_loader.op_builder.spec import BuildSpec

StrPath = str | os.PathLike[str]


class _CppExtension(_Extension):
    """Override `sources_files`. Relative paths start at the folder of the subclass's module."""

    support_aot = True
    support_jit = True

    def __init__(self, name: str | None = None, priority: int | None = None) -> None:
        super().__init__(name, priority=priority)

    def sources_files(self) -> Sequence[StrPath]:
        raise NotImplementedError(f"{type(self).__name__} must define sources_files()")

    def include_dirs(self) -> Sequence[StrPath]:
        return []

    def cxx_flags(self) -> Sequence[str]:
        return []

    def build_aot(self) -> tuple[BuildSpec, ...]:
        return self._specs()

    def build_jit(self) -> Any:
        try:
            return jit.load(self._specs())
        except BuildError as error:
            raise RefusalError(_refusal(error)) from None

    def load(self) -> Any:
        return self.build_jit()

    def _specs(self) -> tuple[BuildSpec, ...]:
        """The libraries that could serve on this machine, best first."""
        return (self._plain_spec(),)

    def _plain_spec(self) -> BuildSpec:
        return BuildSpec(
            self.name,
            self._absolute(self.sources_files()),
            self._absolute(self.include_dirs()),
            ("-std=c++17", "-O2", "-fPIC", *self.cxx_flags()),
        )

    def _absolute(self, paths: Iterable[StrPath]) -> tuple[str, ...]:
        file = getattr(sys.modules.get(type(self).__module__), "__file__", None)
        home = os.path.dirname(file or "")
        return tuple(os.path.abspath(os.path.join(home, path)) for path in paths if path)

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        yield from super()._machine_refusals(machine)
        specs = self._specs()
        toolchain = jit.usable_toolchain(specs[0].uses_cuda)
        if isinstance(toolchain, BuildError) and self._build_state() == "jit":
            yield _refusal(toolchain)

    def _build_state(self) -> str | None:
        try:
            return jit.build_state(self._specs())
        except BuildError:
            return "jit"


def _refusal(error: BuildError) -> Refusal:
    return Refusal(error.reason, error.fix, error.broken)
