"""The base class of our own CPU kernels: plain C++, one library for each instruction set."""

import ctypes
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.cpp import SOURCE_ROOT, StrPath, _CppExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.op_builder import isa as isas
from kernel_loader.op_builder import jit
from kernel_loader.op_builder.errors import announce
from kernel_loader.op_builder.spec import BuildSpec
from kernel_loader.op_builder.target import WHEEL_TARGET, host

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

_wrong_isas: set[str] = set()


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
    _extra_isas: Sequence[str] = ()  # those of EXTRA_ISAS that it gains from, best first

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
        on_linux = (WHEEL_TARGET.get() or host()).platform == "linux"
        extras = [name for name in self._extra_isas if on_linux or name not in isas.LINUX_ONLY]
        return self._with_extras(super()._shipped_isas(), extras, self._multiplies == "bytes")

    def _specs(self) -> tuple[BuildSpec, ...]:
        names = isas.usable_isas()
        cap = names[0] if isas.is_capped() else None
        extras = [
            name
            for name in self._extra_isas
            if isas.EXTRA_ISAS[name] in {*names} - {cap}
            and name not in _wrong_isas
            and isas.cpu_has(name)
        ]
        # Intel's bfloat16 dot products do half as much in a cycle as its float32 instructions.
        widens = bool(self._multiplies) and not cap and isas.cpu_vendor() == "GenuineIntel"
        return self._for_isas(
            self._with_extras(names, extras, widens or self._multiplies == "bytes")
        )

    @staticmethod
    def _with_extras(names: Sequence[str], extras: Sequence[str], no_bf16: bool) -> tuple[str, ...]:
        """Each set comes after those that extend it."""
        every = (
            each
            for name in names
            for each in (*(extra for extra in extras if isas.EXTRA_ISAS[extra] == name), name)
        )
        return tuple(name for name in every if not (no_bf16 and name == _BF16_DOTS))

    def _would_load(self, isa: str) -> bool:
        """As far as is known without building."""
        specs = self._specs()
        return specs[0].isa == isa == jit.forecast(specs)[1]

    def _open_best(self, specs: Sequence[BuildSpec]) -> Any:
        library = super()._open_best(specs)
        if wrong := _failed_first_use(library):
            _wrong_isas.add(wrong)
            announce(f"not using {wrong}: its first-use check failed in {specs[0].name}")
            return self._open_best([spec for spec in specs if spec.isa != wrong])
        return library

    def _opener(self, spec: BuildSpec) -> jit.Opener:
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


def _failed_first_use(library: ctypes.CDLL) -> str | None:
    """Its instruction set, if it has the check of first_use.h, and that fails."""
    if check := getattr(library, "kl_wrong_isa", None):
        check.restype = ctypes.c_char_p
        return (check() or b"").decode() or None
    return None
