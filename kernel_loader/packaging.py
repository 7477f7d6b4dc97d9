"""For setup.py: `BUILD_EXT=1 pip install .` compiles a package's extensions into its wheel."""

import fnmatch
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

from kernel_loader.extensions.core.bases.cpp import _CppExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.op import Op
from kernel_loader.op_builder import zig
from kernel_loader.op_builder.environment import SettingError, read_switch, split_names
from kernel_loader.op_builder.errors import BuildError, CompileError, announce
from kernel_loader.op_builder.spec import PREBUILT, BuildSpec
from kernel_loader.op_builder.target import WHEEL_TARGETS, describing_for, requested_tag
from kernel_loader.op_builder.toolchain import lacks_only_zig

__all__ = ["setup_options"]


def setup_options(extensions: Iterable[type[_Extension] | Op]) -> dict[str, Any]:
    """Keywords for `setuptools.setup`. They compile nothing unless BUILD_EXT or BUILD_FOR asks."""
    specs: list[BuildSpec] = []
    modules = []
    try:
        tag = requested_tag()
        target = WHEEL_TARGETS[tag] if tag else None
        with describing_for(target):
            descriptions = [found.build_aot() for found in _requested(extensions, bool(tag))]
        for description in descriptions:
            if isinstance(description, setuptools.Extension):  # as ColossalAI's return
                modules.append(description)
            else:
                specs += description or ()
        if tag and (modules or any(spec.target != target for spec in specs)):
            raise SettingError("BUILD_FOR cannot serve an extension with its own build_aot()")
        needs_zig = any(not (spec.abi or spec.cuda) for spec in specs) and lacks_only_zig(target)
    except (BuildError, SettingError) as error:
        raise SystemExit(f"error: {error}") from None
    options: dict[str, Any] = {"cmdclass": {"build": _FreshBuild}}
    if needs_zig:
        options["setup_requires"] = [zig.REQUIREMENT]  # pip and build then install it
    if specs or modules:
        options["distclass"] = _NativeDistribution
        options["cmdclass"]["build_ext"] = _build_command(specs, bool(modules))
    if modules:
        options["ext_modules"] = modules
    elif specs and not any(spec.abi for spec in specs):
        options["cmdclass"]["bdist_wheel"] = _wheel_command(tag)
    return options


class _NativeDistribution(setuptools.Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


def _wheel_command(platform_tag: str | None) -> type:
    class AnyPythonWheel(bdist_wheel):  # type: ignore[misc]
        def get_tag(self) -> tuple[str, str, str]:
            return "py3", "none", platform_tag or super().get_tag()[2]

    return AnyPythonWheel


class _FreshBuild(build):  # type: ignore[misc]
    """setuptools would ship what an earlier build left, and trusts file times to spot a change."""

    def run(self) -> None:
        if Path(self.build_base).resolve() in Path(self.build_lib).resolve().parents:
            shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()


def _requested(listed: Iterable[type[_Extension] | Op], by_default: bool) -> list[_Extension]:
    try:
        if not read_switch("BUILD_EXT", by_default):
            return []
        patterns: tuple[str, ...] = ()
    except SettingError:
        patterns = split_names(os.environ["BUILD_EXT"])
    classes = [c for item in listed for c in (item._extensions if isinstance(item, Op) else [item])]
    extensions = [extension for cls in classes if (extension := cls()).support_aot]
    if not patterns:
        return [extension for extension in extensions if _is_wanted_here(extension)]

    def matches(extension: _Extension, pattern: str) -> bool:
        return pattern == extension.op or fnmatch.fnmatchcase(extension.name.lower(), pattern)

    for pattern in patterns:
        if not any(matches(extension, pattern) for extension in extensions):
            names = ", ".join(extension.name for extension in extensions)
            raise SettingError(f"BUILD_EXT names {pattern!r}; use 1, 0, or some of: {names}")
    return [found for found in extensions if any(matches(found, name) for name in patterns)]


def _is_wanted_here(extension: _Extension) -> bool:
    if isinstance(extension, _CppExtension):
        obstacle = extension._aot_obstacle()
    else:
        obstacle = None if extension.is_hardware_available() else "its hardware is not available"
    if obstacle:
        announce(f"leaving out {extension.name}: {obstacle}")
    return not obstacle


def _build_command(specs: Sequence[BuildSpec], has_modules: bool) -> type:
    torch_builder = sys.modules.get("torch.utils.cpp_extension") if has_modules else None
    base: Any = torch_builder.BuildExtension if torch_builder else build_ext

    class BuildLibraries(base):  # type: ignore[misc]
        def run(self) -> None:
            in_place = self.inplace or self.editable_mode
            super().run()
            try:
                _prebuild(specs, None if in_place else self.build_lib)
            except BuildError as error:
                output = error.output if isinstance(error, CompileError) else ""
                raise SystemExit(f"{output}\nerror: {error}") from None
            except SettingError as error:
                raise SystemExit(f"error: {error}") from None

    return BuildLibraries


def _prebuild(specs: Sequence[BuildSpec], build_lib: str | None) -> None:
    from kernel_loader.op_builder.aot import prebuild

    targets = []
    for spec in specs:
        if not (spec.package and spec.prebuilt_dir):
            raise BuildError(f"{spec.name} is defined outside a package, so nothing can ship it")
        if build_lib is None:
            targets.append((spec, spec.prebuilt_dir))
        else:
            folder = Path(build_lib, *spec.package.split("."), PREBUILT).absolute()
            targets.append((spec, str(folder)))
    if build_lib is not None:
        _check_sources_ship(specs, build_lib)
    for destination in {destination for _, destination in targets}:
        shutil.rmtree(destination, ignore_errors=True)
    prebuild(targets)


def _check_sources_ship(specs: Sequence[BuildSpec], build_lib: str) -> None:
    """At run time, the installed sources are what shows that a library is current."""
    shipped = {path.read_bytes() for path in Path(build_lib).rglob("*") if path.is_file()}
    project = os.path.join(os.path.realpath("."), "")
    for spec in specs:
        for path, text in spec.scan_own().files.items():
            if path.startswith(project) and text not in shipped:
                raise BuildError(
                    f"{spec.name} reads {os.path.relpath(path)}, which the wheel would not hold",
                    "keep it inside the package, and list it in package_data",
                )
