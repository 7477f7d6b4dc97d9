"""Running the compiler on one description, inside a folder that nobody else uses."""

import contextlib
import errno
import functools
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kernel_loader.op_builder import nvcc, zig
from kernel_loader.op_builder.deadline import Deadline
from kernel_loader.op_builder.errors import CompileError, IsaRefusedError
from kernel_loader.op_builder.isa import ALL_ISAS
from kernel_loader.op_builder.process import SHELL, Run, guarded, guarded_script
from kernel_loader.op_builder.sources import Sources, file_digest
from kernel_loader.op_builder.spec import BuildSpec
from kernel_loader.op_builder.store import Binary, Headers
from kernel_loader.op_builder.toolchain import Toolchain, environment_flags, find_ninja

_LIBRARY = "library.so"
_SHOWN_LINES = 20
_DISK_FULL = ("No space left on device", "Disk quota exceeded")

# Linking with one of these makes the whole process flush denormals once the library is loaded.
_NEVER_LINKED = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations")


def compile_library(
    spec: BuildSpec,
    sources: Sources,
    toolchain: Toolchain,
    folder: str,
    jobs: int,
    deadline: Deadline,
    each_second: Callable[[], None],
) -> Binary:
    """Raises OSError if the folder is at fault, and BuildError if the build is."""

    def while_waiting() -> None:
        deadline.check(str(toolchain.nvcc or toolchain.cxx))
        each_second()

    run = functools.partial(_run, folder=folder, toolchain=toolchain, each_second=while_waiting)
    started, given = time.time(), spec
    if toolchain.nvcc:
        spec = nvcc.prepare(spec, toolchain, folder, run)
    objects = [f"{index}.o" for index in range(len(spec.sources))]
    steps = {
        output: _compile_command(spec, toolchain, source, output)
        for source, output in zip(spec.sources, objects, strict=True)
    }
    for steps[_LIBRARY] in _link_commands(spec, toolchain, objects):
        status, output = _run_steps(folder, steps, jobs, run)
        if status == 0 or "undefined" not in output:
            break
    library = os.path.join(folder, _LIBRARY)
    digest = file_digest(library)
    if status == 0 and digest and os.path.getsize(library):
        headers = _unscanned_headers(given, sources, folder, started, spec.system_include_dirs)
        return Binary(given, library, digest, sources.digest, headers)
    if any(sign in output for sign in _DISK_FULL):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder)
    if spec.isa and _lacks_isa(toolchain, spec.isa, folder, run):
        raise IsaRefusedError(f"{toolchain.cxx} cannot compile for {spec.isa}", "upgrade it")
    error = CompileError(
        f"compiling {spec.title} with {toolchain.nvcc or toolchain.cxx} failed:\n"
        + (_excerpt(output) or "the compiler printed nothing and left no library"),
        nvcc.mend_for(output),
    )
    error.output = "\n".join([*map(shlex.join, steps.values()), "", output])
    raise error


def _compile_command(spec: BuildSpec, toolchain: Toolchain, source: str, output: str) -> list[str]:
    common = [f"-I{folder}" for folder in spec.include_dirs]
    common += [word for folder in spec.system_include_dirs for word in ("-isystem", folder)]
    common += ["-MMD", "-MF", f"{output}.d", "-c", "-o", output]
    if toolchain.nvcc and source.endswith(".cu"):
        return [*toolchain.nvcc.command, *spec.nvcc_flags, *common, source]
    flags = toolchain.cxx.spelled([*spec.cxx_flags, *environment_flags(spec)])
    if source.endswith(".c"):
        flags = ["-x", "c", *(flag for flag in flags if not re.match(r"-std=\w+\+\+", flag))]
    return [*toolchain.cxx.command, *flags, *common, source]


def _link_commands(spec: BuildSpec, toolchain: Toolchain, objects: list[str]) -> list[list[str]]:
    """A later one is for when the one before it misses a symbol."""
    given = (*spec.cxx_flags, *environment_flags(spec))
    flags = [flag for flag in given if flag not in _NEVER_LINKED]
    if toolchain.nvcc:  # it alone knows where its toolkit keeps the CUDA runtime
        driver, flags = toolchain.nvcc.command, [*spec.nvcc_flags, *nvcc.for_linker(flags)]
    else:
        driver = toolchain.cxx.command
    folders = [f"-L{folder}" for folder in spec.library_dirs]
    # Flags come after the objects, because a library serves only what comes before it.
    link = [*driver, "-shared", *folders, *objects, *flags, *spec.link_flags, "-o", _LIBRARY]
    return zig.link_commands(link, spec.system) if toolchain.cxx.is_zig else [link]


def _run_steps(folder: str, steps: dict[str, list[str]], jobs: int, run: Run) -> tuple[int, str]:
    if ninja := find_ninja():
        _write_plan(folder, steps)
        return run([ninja, "-j", str(jobs)])
    printed = ""
    for command in steps.values():
        status, output = run(command)
        printed += output
        if status:
            break
    return status, printed


def _write_plan(folder: str, steps: dict[str, list[str]]) -> None:
    plan = ["rule run", "  command = $line"]
    for output, command in steps.items():
        if sys.platform == "win32":
            line = subprocess.list2cmdline(command).replace("$", "$$")
        else:  # a script, because ninja's syntax cannot spell every path
            Path(folder, f"{output}.sh").write_bytes(os.fsencode(guarded_script(command)))
            line = f"{SHELL} {output}.sh"
        inputs = [step for step in steps if step != output] if output == _LIBRARY else []
        plan += [" ".join([f"build {output}: run", *inputs]), f"  line = {line}"]
    Path(folder, "build.ninja").write_bytes(os.fsencode("\n".join(plan) + "\n"))


def _run(
    command: Sequence[str],
    folder: str,
    toolchain: Toolchain,
    each_second: Callable[[], None],
) -> tuple[int, str]:
    # The compiler looks for its assembler and linker on PATH.
    path = [os.environ.get("PATH"), os.path.dirname(toolchain.cxx.command[0]), os.defpath]
    settings = {"PATH": os.pathsep.join(filter(None, path)), "TMPDIR": ".", "LC_ALL": "C"}
    if toolchain.cxx.is_zig:
        settings |= zig.environment(folder)
    # A file, since a pipe would stay open in any child that another thread forks meanwhile.
    log = Path(folder, "output.log")
    environment = {**os.environ, **settings, "NINJA_STATUS": "[ninja] "}
    with (
        log.open("wb") as output,
        guarded(command, cwd=folder, env=environment, stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            each_second()
            os.utime(folder)  # tells housekeeping that it is in use
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    if process.returncode:
        Path(folder, "room").write_bytes(bytes(1 << 16))  # a full disk loses the log as well
    return process.returncode, log.read_text("utf-8", "replace")


def _lacks_isa(toolchain: Toolchain, name: str, folder: str, run: Run) -> bool:
    def compiles(isa: str) -> bool:
        Path(folder, "probe.cpp").write_text(ALL_ISAS[isa].probe)
        flags = toolchain.cxx.spelled(ALL_ISAS[isa].flags)
        return run([*toolchain.cxx.command, *flags, "-c", "probe.cpp"])[0] == 0

    return not compiles(name) and compiles("generic")


def _excerpt(output: str) -> str:
    """The compiler's own words, from just before its first error."""
    noise = ("[ninja] ", "ninja: ", "FAILED: ", f"{SHELL} ")
    lines = [line for line in output.splitlines() if line and not line.startswith(noise)]
    first = next((row for row, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    return "\n".join(lines[max(first - 2, 0) :][:_SHOWN_LINES])


def _unscanned_headers(
    spec: BuildSpec, sources: Sources, folder: str, started: float, system_dirs: Sequence[str]
) -> Headers:
    """Digests of what only the compiler could find: through a macro, `-include` or a `-I` flag."""

    def prefixes(*folders: str) -> tuple[str, ...]:
        return tuple(os.path.join(os.path.realpath(path), "") for path in folders)

    home = os.path.realpath(os.path.dirname(spec.sources[0]))
    own, skipped = prefixes(home, *spec.include_dirs), prefixes(folder, *system_dirs)
    headers: Headers = {}
    for rule in Path(folder).glob("*.o.d"):
        for word in re.findall(r"(?:\\.|[^\s\\])+", os.fsdecode(rule.read_bytes())):
            spelled = re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$")
            path = os.path.realpath(os.path.join(folder, spelled))
            if path in sources.files or path.startswith(skipped) or not os.path.isfile(path):
                continue
            name = os.path.relpath(path, home) if path.startswith(own) else path
            edited_meanwhile = started < os.path.getmtime(path) <= time.time()
            headers[name] = None if edited_meanwhile else file_digest(path)
    return headers
