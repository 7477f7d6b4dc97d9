"""The base class of our own CPU kernels: plain C++, one library for each instruction set."""

import ctypes
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.cpp import SOURCE_ROOT, StrPath, _CppExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.op_builder import isa as isas
from kernel_loader.op_builder.jit import Opener
from kernel_loader.op_builder.spec import BuildSpec

_BF16_DOTS = "avx512_bf16"
_FLAGS = (
    "-ffp-contract=off",  # kernels say where they fuse, so compilers agree on the result
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
# Leaves out libstdc++, which may be older in the running process than beside the compiler.
_ONLY_NEEDED_LIBRARIES = {"darwin": ("-Wl,-dead_strip_dylibs",), "win32": ()}


class CpuExtension(BuiltinExtension, _CppExtension):
    """Its launches are the kernels of `<family>/<op>.cpp`, unless `_wrapper` stands between."""

    priority = 40
    for_each_isa = True
    devices: Collection[str] | None = ("cpu",)
    dtypes: Collection[str] | None = ("float32", "bfloat16", "float16")
    _interface = None  # those headers are part of its source
    _module = "cpu"
    _library: str | None = None  # the name of a build that it shares with another extension
    _wrapper: str | None = None  # a class in that module, made with the library
    _multiplies: Literal["bfloat16", "bytes"] | None = None  # with dot products, if the CPU can

    def sources_files(self) -> Sequence[StrPath]:
        family = self._family().rpartition(".")[2]
        return [os.path.join(SOURCE_ROOT, "ops", family, f"{self.op}.cpp")]

    def include_dirs(self) -> Sequence[StrPath]:
        return [SOURCE_ROOT]

    def cxx_flags(self) -> Sequence[str]:
        return _FLAGS

    def spec_for(self, isa: str) -> BuildSpec:
        """The sources and flags for one instruction set, of any architecture."""
        return self._for_isas([isa])[0]

    def _shipped_isas(self) -> tuple[str, ...]:
        names = super()._shipped_isas()
        if self._multiplies == "bytes":
            names = tuple(name for name in names if name != _BF16_DOTS)
            names += tuple(filter(None, map(isas.WITH_BYTE_DOTS.get, names)))
        return names

    def _specs(self) -> tuple[BuildSpec, ...]:
        names = isas.usable_isas()
        if self._multiplies == "bytes":
            return self._for_isas(tuple(_with_byte_dots(names)))
        # Intel's bfloat16 dot products do half as much in a cycle as its float32 instructions.
        widens = self._multiplies and not isas.is_capped() and isas.cpu_vendor() == "GenuineIntel"
        return self._for_isas([name for name in names if not (widens and name == _BF16_DOTS)])

    def _opener(self, spec: BuildSpec) -> Opener:
        return ctypes.CDLL

    def _whole_spec(self) -> BuildSpec:
        spec = self._plain_spec().with_defaults()
        link_flags = _ONLY_NEEDED_LIBRARIES.get(spec.system.platform, ("-Wl,--as-needed",))
        return spec._replace(name=self._library or spec.name, link_flags=link_flags)

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        from kernel_loader.extensions.runtime.native import thread_pool

        if not any(thread_pool()):
            yield "runs on one thread: this torch exports no way into its pool; upgrade torch"

    def _implementation(self) -> Any:
        from kernel_loader.extensions.runtime.native import NativeLibrary

        library = NativeLibrary(self.build_jit())
        return getattr(self._import(), self._wrapper)(library) if self._wrapper else library


def _with_byte_dots(usable: Sequence[str]) -> Iterator[str]:
    """Each set comes after its extension, unless KERNEL_LOADER_ISA names that very set."""
    for name in usable:
        extended = isas.WITH_BYTE_DOTS.get(name)
        is_cap = isas.is_capped() and name == usable[0]
        if extended and isas.has_byte_dots(extended) and not is_cap:
            yield extended
        if name != _BF16_DOTS:
            yield name
