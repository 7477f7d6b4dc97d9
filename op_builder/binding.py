"""How Python reaches a library: through ctypes, as a Python module, or as torch ops.

The sources say which. Only the last two tie a binary to one Python or one torch.
"""

import ctypes
import importlib.util
import os
import re
import sysconfig
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from kernel_loader.op_builder.errors import BuildError
from kernel_loader.op_builder.sources import file_digest
from kernel_loader.op_builder.spec import BuildSpec, identifier

Macros = Callable[[], Mapping[str, str]]  # called only once torch is known to be there

_TORCH_HEADERS = ("torch/", "ATen/", "c10/")
_PYTHON_HEADERS = ("Python.h", "pybind11/", "torch/extension.h", "torch/python.h")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(\w+)|\bPyInit_(\w+)")
_OPS = re.compile(r"\b(?:STABLE_)?TORCH_LIBRARY(_FRAGMENT|_IMPL)?(?:_EXPAND)?\s*\(\s*(\w+)")

# What torch's own extension builder defines, and so what existing sources expect.
_TORCH_NVCC_FLAGS = (
    "--expt-relaxed-constexpr",
    *(f"-D__CUDA_NO_{kind}_OPERATORS__" for kind in ("HALF", "HALF2")),
    *(f"-D__CUDA_NO_{kind}_CONVERSIONS__" for kind in ("HALF", "BFLOAT16")),
)

_registered: dict[str, tuple[str | None, Any]] = {}  # by name: a library's digest, and its result


class Binding(NamedTuple):
    name: str
    needs_torch: bool
    needs_python: bool
    module: str | None
    namespaces: dict[str, bool]  # of torch ops, and whether the library claims each for itself

    def complete(self, spec: BuildSpec, pybind11_abi: Macros) -> BuildSpec:
        """`spec` with the headers, libraries and versions that this binding needs."""
        if self.needs_torch or self.needs_python:
            spec = self._with_torch(spec, pybind11_abi)  # which also ships pybind11
        if self.needs_python:
            spec = spec._replace(
                abi=(*spec.abi, str(sysconfig.get_config_var("SOABI"))),
                link_flags=(*spec.link_flags, *self._python_link_flags()),
            )
        return spec

    def open(self, path: str) -> Any:
        if not self.namespaces:
            return self._open(path)
        # Defining a torch op twice throws while the library loads, which ends the process.
        digest = file_digest(path)
        if self.name not in _registered:
            for namespace in (name for name, claimed in self.namespaces.items() if claimed):
                _check_unclaimed(namespace)
            _registered[self.name] = digest, self._open(path)
        if _registered[self.name][0] != digest:
            raise BuildError(
                f"{self.name} has changed, but torch cannot replace the ops of its earlier build",
                "restart Python",
            )
        return _registered[self.name][1]

    def _open(self, path: str) -> Any:
        library = ctypes.CDLL(path)
        if self.module and hasattr(library, f"PyInit_{self.module}"):
            return _import(self.module, path)
        if self.namespaces:
            import torch

            return getattr(torch.ops, max(self.namespaces, key=self.namespaces.__getitem__))
        return library

    def _python_link_flags(self) -> list[str]:
        flags = ["-ltorch_python"] if self.needs_torch else []
        return [*flags, "-Wl,-undefined,dynamic_lookup"] if _is_macos() else flags

    def _with_torch(self, spec: BuildSpec, pybind11_abi: Macros) -> BuildSpec:
        try:
            import torch
        except ImportError:
            raise BuildError(
                f"{spec.name} includes torch or Python headers, and torch is not importable",
                "install torch first, then use pip's --no-build-isolation",
            ) from None
        include, lib = (os.path.join(torch.__path__[0], part) for part in ("include", "lib"))
        release = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
        flags = [
            "-std=c++20" if release >= (2, 13) else "-std=c++17",
            f"-DTORCH_EXTENSION_NAME={identifier(spec.name)}",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(["-DTORCH_API_INCLUDE_EXTENSION_H"] if self.needs_python else []),
        ]
        pybind_abi = [f'-D{name}="{value}"' for name, value in pybind11_abi().items()]
        build = (torch.__version__, torch.version.git_version, torch.version.cuda)
        libraries = ["c10", "torch_cpu", "torch"] if self.needs_torch else []
        if libraries and spec.cuda and os.path.exists(os.path.join(lib, "libtorch_cuda.so")):
            libraries += ["c10_cuda", "torch_cuda"]
        return spec._replace(
            cxx_flags=(*flags, *pybind_abi, *spec.cxx_flags),
            nvcc_flags=(*flags, *_TORCH_NVCC_FLAGS, *spec.nvcc_flags) if spec.cuda else (),
            link_flags=(*spec.link_flags, *(f"-l{library}" for library in libraries)),
            abi=(*spec.abi, *map(str, build)),
            system_include_dirs=(
                include,
                os.path.join(include, "torch", "csrc", "api", "include"),
                sysconfig.get_path("include", "posix_prefix"),
                *_separate_pybind11(include),
            ),
            library_dirs=(lib,),
        )


def binding_of(spec: BuildSpec) -> Binding:
    sources = spec.scan()
    texts = (sources.files[os.path.realpath(source)] for source in spec.sources)
    code = " ".join(_COMMENT_OR_STRING.sub(" ", text.decode("latin-1")) for text in texts)

    def expand(name: str) -> str:
        return identifier(spec.name) if name == "TORCH_EXTENSION_NAME" else name

    def includes(headers: tuple[str, ...]) -> bool:
        return any(name.startswith(headers) for name in sources.includes)

    module, namespaces = _MODULE.search(code), dict[str, bool]()
    for kind, name in _OPS.findall(code):
        namespaces[expand(name)] = namespaces.get(expand(name), False) or not kind
    return Binding(
        spec.name,
        needs_torch=includes(_TORCH_HEADERS) or bool(namespaces),
        needs_python=includes(_PYTHON_HEADERS) or bool(module),
        module=expand(module[1] or module[2]) if module else None,
        namespaces=namespaces,
    )


def _separate_pybind11(torch_include: str) -> list[str]:
    """PyPI's torch holds pybind11's headers; conda-forge's leaves them to pybind11's package."""
    if os.path.isdir(os.path.join(torch_include, "pybind11")):
        return []
    found = importlib.util.find_spec("pybind11")
    return (
        [os.path.join(os.path.dirname(found.origin), "include")] if found and found.origin else []
    )


def _is_macos() -> bool:
    return sysconfig.get_platform().startswith("macosx")


def _import(name: str, path: str) -> ModuleType:
    # Python and pybind11 both remember a module by its full name, so each build gets its own.
    found = importlib.util.spec_from_file_location(f"_built_{file_digest(path)}.{name}", path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _check_unclaimed(namespace: str) -> None:
    import torch

    try:
        torch.library.Library(namespace, "DEF")  # gives the claim up as it is dropped
    except (RuntimeError, ValueError):
        raise BuildError(
            f"another library has already defined the torch op namespace {namespace!r}",
            "give TORCH_LIBRARY another name, or load only one of the two",
        ) from None
