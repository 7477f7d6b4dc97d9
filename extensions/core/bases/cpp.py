"""The base class of extensions that are compiled from C or C++."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernel_loader.extensions.core.bases.hardware_check import HardwareCheck
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.op_builder import isa, jit
from kernel_loader.op_builder.errors import BuildError, CannotCompileError
from kernel_loader.op_builder.sources import Interface
from kernel_loader.op_builder.spec import BuildSpec
from kernel_loader.op_builder.target import WHEEL_TARGET, host
from kernel_loader.op_builder.toolchain import Toolchain

StrPath = str | os.PathLike[str]

SOURCE_ROOT = os.path.normpath(os.path.join(os.path.realpath(__file__), *[os.pardir] * 3))
ABI_VERSION = 2  # as in abi.h
_INTERFACE = Interface(os.path.join(SOURCE_ROOT, "shared", "csrc"), ABI_VERSION)
_PUBLIC_HEADERS = os.path.join(_INTERFACE.folder, "include")


class _CppExtension(HardwareCheck):
    """Override `sources_files`. Relative paths start at the folder of the module that does.

    `include_dirs` defaults to `csrc` if that exists, and `cxx_flags` to `-std=c++17 -O2`. Prefer
    `KL_EXPORT` to plain functions, since raw pointers do not mix with tracing. A changed
    `TORCH_LIBRARY` source needs a new process. A build with `-march=native` serves only a CPU with
    the same features. Test for any other CPU flag in `is_hardware_available`.
    """

    support_aot = True
    support_jit = True
    for_each_isa = False  # build for each instruction set, and load the best that the CPU runs

    cached_op: Any = None  # where ColossalAI's extensions keep what they have loaded

    _needs_nvcc = False
    _interface: Interface | None = _INTERFACE

    def __init__(
        self,
        name: str | None = None,
        priority: int | None = None,
        *,
        support_aot: bool | None = None,
        support_jit: bool | None = None,
    ) -> None:
        super().__init__(name, support_aot, support_jit, priority)
        # ColossalAI's extensions add these to their flags.
        self.version_dependent_macros = [f"-DVERSION_GE_1_{minor}" for minor in (1, 3, 5)]

    def sources_files(self) -> Sequence[StrPath]:
        raise NotImplementedError(f"{type(self).__name__} must define sources_files()")

    def include_dirs(self) -> Sequence[StrPath]:
        csrc = self.csrc_abs_path("")
        return [csrc] if os.path.isdir(csrc) else []

    def cxx_flags(self) -> Sequence[str]:
        return []

    def relative_to_abs_path(self, code_path: StrPath) -> str:
        file = getattr(sys.modules.get(self._home_module()), "__file__", None)
        folder = os.path.dirname(file or "")
        beside = os.path.abspath(os.path.join(folder, code_path))
        if os.path.exists(beside):
            return beside
        # In ColossalAI's layout, paths start at the folder "extensions" that holds the module.
        while folder != (parent := os.path.dirname(folder)):
            folder, found = parent, os.path.abspath(os.path.join(parent, code_path))
            if os.path.basename(folder) == "extensions" and os.path.exists(found):
                return found
        return beside

    def csrc_abs_path(self, path: StrPath) -> str:
        return self.relative_to_abs_path(os.path.join("csrc", path))

    def pybind_abs_path(self, path: StrPath) -> str:
        return self.relative_to_abs_path(os.path.join("pybind", path))

    def strip_empty_entries(self, args: Iterable[str]) -> list[str]:
        return list(filter(None, args))

    @functools.cached_property
    def prebuilt_module_path(self) -> str:
        return ".".join(filter(None, (_top_package(self._home_module()), "_C")))

    @functools.cached_property
    def prebuilt_import_path(self) -> str:
        """The name to give a `setuptools.Extension` that a subclass's `build_aot` returns."""
        return f"{self.prebuilt_module_path}.{self.name}"

    def import_op(self) -> Any:
        """What was built ahead of time, or an `ImportError`."""
        if not self._has_own_module() and self._build_state() == "aot":
            return _CppExtension.build_jit(self)
        return importlib.import_module(self.prebuilt_import_path)

    def build_aot(self) -> Any:
        """The description of each library to ship, for `kernel_loader.packaging`."""
        if self.for_each_isa:
            return self._for_isas(self._shipped_isas())
        return self._specs()

    def build_jit(self) -> Any:
        """A `ctypes.CDLL`, a Python module, or a `torch.ops` namespace, as the sources bind."""
        try:
            specs = self._specs()
            if not self.support_jit and jit.build_state(specs) == "jit":
                raise self._not_prebuilt()
            return self._open_best(specs)
        except BuildError as error:
            raise RefusalError(_refusal(error)) from None

    def load(self) -> Any:
        """What `build_jit` returns; but for a library of `KL_EXPORT`ed kernels, its launches."""
        if self._has_own_module():
            with contextlib.suppress(ImportError):  # it may be for another torch
                return self.import_op()
        built = self.build_jit()
        if isinstance(built, ctypes.CDLL) and hasattr(built, "kl_forward_about"):
            from kernel_loader.extensions.runtime.native import NativeLibrary

            return NativeLibrary(built)
        if isinstance(built, ctypes.CDLL) and self._should_export_launches():
            fix = "add KL_EXPORT(forward, <its struct>, <its function>) to the source"
            raise RefusalError(Refusal("its library exports no forward launch", fix, broken=True))
        return built

    def _should_export_launches(self) -> bool:
        """A subclass with its own `load` may want any function of the library."""
        if type(self).load is not _CppExtension.load or not self._lists_sources():
            return False
        return "kernel_loader.h" in self._plain_spec().scan_own().includes

    def _lists_sources(self) -> bool:
        return type(self).sources_files is not _CppExtension.sources_files

    def _has_own_module(self) -> bool:
        """Whether setuptools has built what a subclass's own `build_aot` describes."""
        if type(self).build_aot is _CppExtension.build_aot:
            return False
        try:
            return importlib.util.find_spec(self.prebuilt_import_path) is not None
        except ImportError:
            return False

    def _specs(self) -> tuple[BuildSpec, ...]:
        """The libraries that could serve on this machine, best first."""
        return self._for_isas(isa.usable_isas()) if self.for_each_isa else (self._whole_spec(),)

    def _shipped_isas(self) -> tuple[str, ...]:
        return isa.architecture_isas((WHEEL_TARGET.get() or host()).architecture)

    def _for_isas(self, names: Sequence[str]) -> tuple[BuildSpec, ...]:
        return tuple(map(self._whole_spec().for_isa, names))

    def _whole_spec(self) -> BuildSpec:
        from kernel_loader.op_builder.binding import binding_of

        spec = self._plain_spec()
        return binding_of(spec).complete(spec, _pybind11_abi).with_defaults()

    def _plain_spec(self) -> BuildSpec:
        """What the subclass's hooks say."""
        sources = self._paths("sources_files")
        if not sources:
            raise BuildError(f"sources_files() of {self.name} lists no file")
        if not self._needs_nvcc and any(source.endswith(".cu") for source in sources):
            raise BuildError(f"{self.name} has a .cu source", "subclass _CudaExtension")
        return BuildSpec(
            self.name,
            sources,
            (*self._paths("include_dirs"), _PUBLIC_HEADERS),
            self._listed("cxx_flags"),
            package=_top_package(self._home_module()),
            interface=self._interface,
            target=WHEEL_TARGET.get(),
        )

    def _open_best(self, specs: Sequence[BuildSpec]) -> Any:
        return jit.load(specs, self._opener(specs[0]))

    def _opener(self, spec: BuildSpec) -> jit.Opener:
        from kernel_loader.op_builder.binding import binding_of

        return binding_of(spec).open

    def _listed(self, hook: str) -> tuple[str, ...]:
        """What a hook returns, less the empty entries that ColossalAI's extensions leave."""
        entries = getattr(self, hook)() or ()
        if isinstance(entries, str) or not isinstance(entries, Iterable):
            raise TypeError(f"{type(self).__name__}.{hook}() returned {entries!r}, not a list")
        return tuple(os.fspath(entry) for entry in entries if entry)

    def _paths(self, hook: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self.relative_to_abs_path, self._listed(hook))))

    def _home_module(self) -> str:
        return next(cls for cls in type(self).__mro__ if "sources_files" in vars(cls)).__module__

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        refusals = [*super()._machine_refusals(machine)]
        yield from refusals
        if refusals or not self._lists_sources():
            return
        if type(self).build_jit is not _CppExtension.build_jit or self._has_own_module():
            return  # it builds in its own way
        try:
            if machine.has_closed_torch and "unpack.h" in self._plain_spec().scan().includes:
                reason = "on Windows, torch before 2.10 hides the functions that our kernels call"
                raise BuildError(reason, "upgrade torch", broken=False)
            obstacle = jit.usable_toolchain(self._needs_nvcc)
            if not self.support_jit:
                obstacle = self._not_prebuilt()
            if self._needs_nvcc and isinstance(obstacle, Toolchain):
                return  # describing the build would start the GPU's driver
            specs = self._specs()
            if specs[0].abi and isinstance(obstacle, Toolchain):
                obstacle = jit.usable_toolchain(self._needs_nvcc, is_linked=True)
            if not isinstance(obstacle, Toolchain) and jit.build_state(specs) == "jit":
                raise jit.why_unbuilt(specs[0], obstacle)
        except BuildError as error:
            yield _refusal(error)

    def _build_state(self) -> str | None:
        try:
            return jit.build_state(self._specs())
        except (BuildError, NotImplementedError):
            return "jit"

    def _not_prebuilt(self) -> CannotCompileError:
        return CannotCompileError("not prebuilt", "install with BUILD_EXT=1", broken=False)

    def _aot_obstacle(self) -> str | None:
        """Why BUILD_EXT=1 passes it over. A missing compiler is no reason: that is an error."""
        return None if self.is_hardware_available() else "its hardware is not available"


def _top_package(module: str) -> str | None:
    """The outermost package around a module that is not a namespace package."""
    parts = module.split(".")
    for name in (".".join(parts[: length + 1]) for length in range(len(parts))):
        found = sys.modules.get(name)
        if hasattr(found, "__path__") and getattr(found, "__file__", None):
            return name
    return None


def _pybind11_abi() -> dict[str, str]:
    from kernel_loader.extensions.core.torch_private import pybind11_abi

    return pybind11_abi()


def _refusal(error: BuildError) -> Refusal:
    return Refusal(error.reason, error.fix, error.broken)
