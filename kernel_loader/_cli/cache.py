"""Show, prune or clear the build cache."""

import argparse
import contextlib
import os
import shutil
import time

from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.bases.cpp import _CppExtension
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.op_builder.cache import cache_state, zig_folder
from kernel_loader.op_builder.housekeeping import DAY, Stored, stored_builds, sweep_cache
from kernel_loader.op_builder.spec import identifier

_STILL_BUILDING = 60.0  # seconds; a running build touches its folders every second


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=("show", "prune", "clear"),
        help="prune removes builds that are damaged, unfinished or of sources that have changed",
    )
    parser.add_argument(
        "--days", type=float, metavar="N", help="with prune: also remove builds older than this"
    )


def run(args: argparse.Namespace) -> int:
    if args.days is not None and (args.action != "prune" or not args.days >= 0):
        raise ValueError("--days goes with prune, and takes a number that is 0 or more")
    state, builds = cache_state(), stored_builds()
    print(f"cache: {state.folder}" + (f" ({state.problem})" if state.problem else ""))
    if args.action == "show":
        _show(builds)
    elif args.action == "clear":
        _remove(builds, idle_for=0)
        shutil.rmtree(zig_folder(), ignore_errors=True)
    else:
        current = _current_sources()
        _remove([b for b in builds if _is_prunable(b, current, args.days)], _STILL_BUILDING)
    if os.path.isdir(os.path.join(state.folder, "tuning")):
        print("tuning results are kept; `kernel-loader tune --forget` removes them")
    return 0


def _show(builds: list[Stored]) -> None:
    current = _current_sources() if builds else {}
    width = max((len(build.name) for build in builds), default=0)
    for build in builds:
        day = time.strftime("%Y-%m-%d", time.localtime(build.modified))
        facts = f"{build.name:{width}}  {build.isa:11}  {_size(build.size):>9}  {day}"
        print(f"  {facts}  {_fault(build, current) or ''}".rstrip())
    print(_total(builds))


def _remove(builds: list[Stored], idle_for: float) -> None:
    for build in builds:
        build.remove()
    unfinished = sweep_cache(idle_for)
    print(f"removed {_total(builds)}" + (f", and {unfinished} unfinished" if unfinished else ""))


def _is_prunable(build: Stored, current: dict[str, str], days: float | None) -> bool:
    age = time.time() - build.modified
    if days is not None and age >= days * DAY:
        return True
    return bool(_fault(build, current)) and not build.is_building(_STILL_BUILDING)


def _fault(build: Stored, current: dict[str, str]) -> str | None:
    records = build.records()
    if not records:
        return "no library"
    if build.name in current and all(r.get("sources") != current[build.name] for r in records):
        return "outdated"
    return None


def _current_sources() -> dict[str, str]:
    """The digest of each installed extension's sources. Other builds cannot be judged."""
    digests = {}
    for extension in [*REGISTRY.all_extensions(), Probes()]:
        if isinstance(extension, _CppExtension):
            with contextlib.suppress(Exception):  # a plugin's hooks may raise anything
                digests[identifier(extension.name)] = extension._plain_spec().scan().digest
    return digests


def _total(builds: list[Stored]) -> str:
    size = _size(sum(build.size for build in builds))
    return f"{len(builds)} build{'' if len(builds) == 1 else 's'}, {size}"


def _size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
