"""Finding compilers and ninja. Only `Compiler.version` starts a process."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kernel_loader.op_builder import zig
from kernel_loader.op_builder.environment import SettingError
from kernel_loader.op_builder.errors import CannotCompileError
from kernel_loader.op_builder.sources import file_digest
from kernel_loader.op_builder.spec import BuildSpec, short_digest
from kernel_loader.op_builder.target import Target, host

_LARGEST_SCRIPT = 1 << 16
_LONGEST_PROBE = 10.0  # seconds
_USUAL_CUDA_HOME = "/usr/local/cuda"
_APPLES_TOOLS = (
    "/var/db/xcode_select_link",
    "/Applications/Xcode.app",
    "/Library/Developer/CommandLineTools/usr/bin/clang",
)
_INSTALL_ZIG = 'pip install "kernel-loader[compiler]"'
_INSTALL_CXX = "install g++ or clang++, or set CXX to one"

# These would change the results of our own kernels, or the CPUs that a library runs on.
_OVERRULING = re.compile(
    r"-m(arch|cpu)=.*|-m(no-)?(avx|fma|f16c|s?sse|bmi|amx).*|-Ofast|-ffp-(contract|model)=.*"
    r"|-f(fast-math|finite-math-only|unsafe-math-optimizations|associative-math|reciprocal-math)"
    r"|-fno-(signed-zeros|honor-nans|honor-infinities)"
)


class Compiler(NamedTuple):
    command: tuple[str, ...]  # its first word is an absolute path
    is_zig: bool = False

    def __str__(self) -> str:
        return shlex.join(self.command)

    def spelled(self, flags: Sequence[str]) -> list[str]:
        return zig.spelled(flags) if self.is_zig else [*flags]

    def version(self) -> str | None:
        """The line of `--version` that names the release, or None if it does not answer."""
        import subprocess

        from kernel_loader.op_builder.deadline import build_timeout
        from kernel_loader.op_builder.process import guarded

        command, seconds = [*self.command, "--version"], min(build_timeout(), _LONGEST_PROBE)
        try:
            with guarded(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                output, _ = process.communicate(timeout=seconds)
        except (OSError, subprocess.SubprocessError):
            return None
        if process.returncode:
            return None
        lines = output.decode(errors="replace").splitlines()
        return next((line.strip() for line in lines if re.search(r"\d\.\d", line)), None)

    def identity(self) -> list[object]:
        """Changes when another compiler appears behind the same command."""
        return [_program_identity(word) for word in self.command]


class Toolchain(NamedTuple):
    cxx: Compiler
    nvcc: Compiler | None = None

    def identity(self) -> str:
        return short_digest(self.cxx.identity(), self.nvcc and self.nvcc.identity())


def find_cxx() -> Compiler | None:
    """The system's compiler; else zig, unless CXX asks for another."""
    return find_system_cxx() or (None if _given_cxx() else find_zig(host()))


def find_zig(target: Target) -> Compiler | None:
    command = zig.command_for(target)
    return Compiler(command, is_zig=True) if command else None


def find_system_cxx() -> Compiler | None:
    """The compiler that CXX names; without CXX, the first usual one on PATH."""
    if sys.platform == "win32":  # MSVC has no vector types, and g++ misaligns them on the stack
        return None
    if given := _given_cxx():
        commands = [[given] if os.path.isfile(given) else _words("CXX")]
    else:
        commands = [["c++"], ["g++"], ["clang++"]]
    for program, *arguments in commands:
        if (path := shutil.which(program)) and not _is_apples_stub(path):
            return Compiler((os.path.abspath(path), *arguments))
    return None


def find_nvcc() -> Compiler | None:
    """The one under CUDA_HOME if that is set; else on PATH, or in the toolkit's usual place."""
    if home := _given_cuda_home():
        path = shutil.which(os.path.join(home, "bin", "nvcc"))
    else:
        path = shutil.which("nvcc") or shutil.which(f"{_USUAL_CUDA_HOME}/bin/nvcc")
    return Compiler((os.path.realpath(path),)) if path else None


def cuda_home() -> str:
    """Where the toolkit is, or would be."""
    nvcc = find_nvcc()
    found = os.path.dirname(os.path.dirname(nvcc.command[0])) if nvcc else _USUAL_CUDA_HOME
    return os.path.abspath(_given_cuda_home() or found)


def find_ninja() -> str | None:
    """Through its Python package first: a venv that is not activated is not on PATH."""
    try:
        import ninja
    except ImportError:
        return shutil.which("ninja")
    return shutil.which("ninja", path=getattr(ninja, "BIN_DIR", "")) or shutil.which("ninja")


def toolchain_for(
    needs_nvcc: bool, is_linked: bool = False, target: Target | None = None
) -> Toolchain:
    """zig cannot serve nvcc, nor a library that `is_linked` with torch or Python."""
    needs_system_cxx = needs_nvcc or is_linked
    if needs_system_cxx and target:
        raise CannotCompileError(
            "BUILD_FOR cannot build sources that need CUDA, torch or Python",
            "name the other extensions in BUILD_EXT",
        )
    if needs_system_cxx and sys.platform == "win32":
        reason = "sources that need CUDA, torch or Python cannot be built on Windows"
        raise CannotCompileError(reason, "run under WSL", broken=False)
    cxx = find_zig(target) if target else find_system_cxx() if needs_system_cxx else find_cxx()
    if cxx:
        return Toolchain(cxx, require_nvcc() if needs_nvcc else None)
    if target or sys.platform == "win32":
        where, fix = "ziglang is not installed", _INSTALL_ZIG
    elif given := _given_cxx():
        where, fix = f"CXX is {given!r}, which is not a program", _INSTALL_CXX
    else:
        where = "none is on PATH"
        fix = _INSTALL_CXX if needs_system_cxx else f"{_INSTALL_ZIG}, or {_INSTALL_CXX}"
    raise CannotCompileError(f"no C++ compiler: {where}", fix)


def lacks_only_zig(target: Target | None) -> bool:
    """Whether installing ziglang would give a compiler where there is none."""
    return not (find_zig(target) if target else _given_cxx() or find_cxx())


def require_nvcc() -> Compiler:
    if nvcc := find_nvcc():
        return nvcc
    home = _given_cuda_home()
    where = f"CUDA_HOME is {home!r}, which has no bin/nvcc" if home else "nvcc is not on PATH"
    raise CannotCompileError(
        f"no CUDA compiler: {where}", "install the CUDA toolkit, or set CUDA_HOME to it"
    )


def environment_flags(spec: BuildSpec) -> tuple[str, ...]:
    """The part of CXXFLAGS that applies to this library."""
    flags = _words("CXXFLAGS")
    return tuple(flag for flag in flags if not (spec.isa and _OVERRULING.fullmatch(flag)))


def max_jobs() -> int:
    given = os.environ.get("MAX_JOBS", "").strip()
    if not given:
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 8)
    if not given.isdecimal() or int(given) < 1:
        raise SettingError(f"MAX_JOBS is {given!r}; use a whole number above 0")
    return int(given)


def _given_cxx() -> str:
    return "" if sys.platform == "win32" else os.environ.get("CXX", "").strip()


def _is_apples_stub(path: str) -> bool:
    """Every Mac has /usr/bin/c++. Without the developer tools, it only offers to install them."""
    if sys.platform != "darwin" or not path.startswith("/usr/bin/"):
        return False
    return not any(map(os.path.exists, (os.environ.get("DEVELOPER_DIR", ""), *_APPLES_TOOLS)))


def _given_cuda_home() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def _words(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    try:
        return shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)
    except ValueError as error:
        raise SettingError(f"{variable} is {os.environ[variable]!r}: {error}") from None


def _program_identity(word: str) -> object:
    path = shutil.which(word)
    if path is None:
        return word
    path = os.path.realpath(path)
    status = os.stat(path)
    if status.st_size <= _LARGEST_SCRIPT:
        return word, path, file_digest(path)
    return word, path, status.st_size, int(status.st_mtime)  # image layers keep whole seconds
