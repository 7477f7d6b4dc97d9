"""The base class of our own CPU kernels: plain C++, one library for each instruction set."""

import ctypes
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kernel_loader.extensions.builtin_extension import BuiltinExtension, Function
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.cpp_extension import StrPath, _CppExtension
from kernel_loader.op_builder.isa import ISAS, architecture_isas, usable_isas
from kernel_loader.op_builder.jit import Opener
from kernel_loader.op_builder.spec import BuildSpec

_ROOT = os.path.dirname(os.path.realpath(__file__))
_FLAGS = (
    "-ffp-contract=off",  # kernels say where they fuse, so compilers agree on the result
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
# Leaves out libstdc++, which may be older in the running process than beside the compiler.
_ONLY_NEEDED_LIBRARIES = "-Wl,-dead_strip_dylibs" if sys.platform == "darwin" else "-Wl,--as-needed"


class CpuExtension(BuiltinExtension, _CppExtension):
    """Compiles `<op>/*.cpp`, and attaches the result to the `LIBRARY` of `<op>/cpu.py`."""

    priority = 40
    devices: Collection[str] | None = ("cpu",)
    dtypes: Collection[str] | None = ("float32", "bfloat16", "float16")

    def sources_files(self) -> Sequence[StrPath]:
        folder = os.path.join(_ROOT, self.op)
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        return [os.path.join(folder, name) for name in names if name.endswith(".cpp")]

    def include_dirs(self) -> Sequence[StrPath]:
        return [_ROOT]

    def cxx_flags(self) -> Sequence[str]:
        return _FLAGS

    def spec_for(self, isa: str) -> BuildSpec:
        """The sources and flags for one instruction set, of any architecture."""
        return self._for_isas([isa])[0]

    def build_aot(self) -> tuple[BuildSpec, ...]:
        return self._for_isas(architecture_isas())

    def _specs(self) -> tuple[BuildSpec, ...]:
        return self._for_isas(usable_isas())

    def _opener(self, spec: BuildSpec) -> Opener:
        return ctypes.CDLL

    def _for_isas(self, isas: Sequence[str]) -> tuple[BuildSpec, ...]:
        spec = self._plain_spec().with_defaults()
        return tuple(
            spec._replace(
                isa=isa,
                cxx_flags=(*spec.cxx_flags, f"-DKL_ISA={isa}", *ISAS[isa].flags),
                link_flags=(_ONLY_NEEDED_LIBRARIES,),
            )
            for isa in isas
        )

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        from kernel_loader.extensions.native import thread_pool

        if not any(thread_pool()):
            yield "runs on one thread: this torch exports no way into its pool; upgrade torch"

    def _implementation(self) -> Function:
        library = self.build_jit()
        module = self._import()
        module.LIBRARY.attach(library)
        function: Function = getattr(module, self.op)
        return function
