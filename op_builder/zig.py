"""The `ziglang` package: clang, a linker and every system's C library, in one wheel."""

import importlib.util
import os
import re
import shutil
from collections.abc import Sequence

from kernel_loader.op_builder import cache
from kernel_loader.op_builder.target import Target

REQUIREMENT = "ziglang>=0.17,<0.18"  # as in the extra "compiler"; its options change often

_SYSTEMS = {"linux": "linux-gnu.2.28", "win32": "windows-gnu", "darwin": "macos.11.0"}
# What other compilers do unasked.
_USUAL_FLAGS = ("-g0", "-fomit-frame-pointer", "-fno-sanitize=undefined")
_ARM_LEVEL = re.compile(r"-march=armv(\d)(?:\.(\d))?-a")


def command_for(target: Target) -> tuple[str, ...] | None:
    """None without the package. The target is always named, or zig would build for this CPU."""
    found = importlib.util.find_spec("ziglang")
    if not (found and found.origin and target.platform in _SYSTEMS):
        return None
    program = os.path.join(os.path.dirname(found.origin), "zig.exe" if os.name == "nt" else "zig")
    triple = f"{target.architecture}-{_SYSTEMS[target.platform]}"
    return (program, "c++", "-target", triple, *_USUAL_FLAGS) if shutil.which(program) else None


def spelled(flags: Sequence[str]) -> list[str]:
    """zig has its own names for the levels of Arm."""

    def level(found: re.Match[str]) -> str:
        return f"-mcpu=baseline+v{'_'.join(filter(None, found.groups()))}a"

    return [_ARM_LEVEL.sub(level, flag) for flag in flags]


def link_commands(link: Sequence[str], target: Target) -> list[list[str]]:
    """zig builds its libraries anew for each CPU, and takes minutes over the one for C++.

    So no CPU is named, and the first command, which fails if that library is needed, omits it.
    """
    program, _, *rest = (word for word in link if not word.startswith("-m"))
    strict = ["-Wl,-z,defs"] if target.platform == "linux" else []
    return [[program, "cc", *rest, *strict], [program, "c++", *rest]]


def environment(work_folder: str) -> dict[str, str]:
    """zig's cache of our objects trusts file times, so only its own libraries are kept."""
    kept = cache.zig_folder() if cache.cache_state().writable else work_folder
    return {"ZIG_GLOBAL_CACHE_DIR": kept, "ZIG_LOCAL_CACHE_DIR": work_folder}
