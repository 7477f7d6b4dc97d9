"""A digest of the code behind a backend, which shows whether its stored times still hold.

Comments, spacing, imports and the places of files play no part, so a release that only moves or
explains code keeps the times.
"""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernel_loader import extensions
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.cpp import _CppExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.op_builder.spec import BuildSpec, short_digest

_ROOT = Path(extensions.__file__).resolve().parent
_IMPORT = r"^[ \t]*(?:import .*|from (\S+) import (\([^)]*\)|.*))"
_NOT_PYTHON = re.compile(rf'{_IMPORT}|"""[\s\S]*?"""|#.*', re.MULTILINE)
_NOT_CPP = re.compile(r"#\s*include.*|//.*|/\*[\s\S]*?\*/")


@functools.lru_cache(maxsize=256)
def source_digest(extension: _Extension) -> str | None:
    """None if its source cannot be read."""
    try:
        texts = [_NOT_PYTHON.sub("", path.read_text("utf-8")) for path in _python_files(extension)]
        texts += [_NOT_CPP.sub("", text.decode("latin-1")) for text in _native_texts(extension)]
    except Exception:  # a plugin's hooks may raise anything
        return None
    return short_digest(*sorted(filter(None, ("".join(text.split()) for text in texts))))


def _native_texts(extension: _Extension) -> list[bytes]:
    specs: Iterable[BuildSpec] = ()
    if isinstance(extension, CpuExtension):  # which may use several libraries
        specs = {spec.name: spec for spec in extension.build_aot()}.values()
    elif isinstance(extension, _CppExtension) and extension._lists_sources():
        specs = [extension._plain_spec()]
    return [text for spec in specs for text in spec.scan_own().files.values()]


def _python_files(extension: _Extension) -> set[Path]:
    """Of another package's backend, the module that defines it; its version covers the rest."""
    declaration = extension._declaration
    if isinstance(extension, ReferenceExtension) and declaration:
        first = Path(inspect.getfile(declaration._contract().reference)).resolve()
        return _with_imports([first], set()) if _ROOT in first.parents else {first}
    if not (isinstance(extension, BuiltinExtension) and extension._is_ours() and declaration):
        return {Path(inspect.getfile(type(extension)))}
    declaring = {*_files_of(extension._family()), *_files_of(declaration._contract_module)}
    return _with_imports([*_files_of(extension._module_name())], declaring)


def _with_imports(waiting: list[Path], skipped: set[Path]) -> set[Path]:
    """These files, and those of families and of shared code that they import."""
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found | skipped:
            found.add(path)
            for module, names in re.findall(_IMPORT, path.read_text("utf-8"), re.MULTILINE):
                for name in (module, *(f"{module}.{n}" for n in re.findall(r"\w+", names))):
                    waiting += (file for file in _files_of(name) if file.name != "__init__.py")
    return found


def _files_of(module: str | None) -> Iterator[Path]:
    """The file of a module, if it is one of those. Importing it might need a vendor's package."""
    parts = (module or "").removeprefix(f"{extensions.__name__}.").split(".")
    if parts[0] in ("ops", "shared"):
        stem = _ROOT.joinpath(*parts)
        yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
