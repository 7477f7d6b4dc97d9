"""Compile native extensions into the cache now, as for an image or a cluster."""

import argparse
import contextlib
import fnmatch
import os
from collections.abc import Iterator, Sequence

from kernel_loader._dispatch.ranking import availability
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import read_settings, suggestion
from kernel_loader.extensions.core.bases.cpp import _CppExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import Refusal, RefusalError, refusal_from
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.op_builder import jit
from kernel_loader.op_builder.cache import cache_state
from kernel_loader.op_builder.environment import SettingError, split_names
from kernel_loader.op_builder.errors import BuildError, IsaRefusedError, announce

_OUTCOMES = {"aot": "prebuilt", "cached": "already cached"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="ops, extensions or globs (default: all)")
    parser.add_argument(
        "--all-isas",
        action="store_true",
        help="build for every CPU of this architecture, not just for this one",
    )


def run(args: argparse.Namespace) -> int:
    names = split_names(" ".join(args.names))
    extensions = _chosen(names)
    width = max((len(extension.name) for extension in extensions), default=0)
    failed = False
    with _compiling_allowed():
        for extension in extensions:
            try:
                outcome = _build(extension, args.all_isas)
            except SettingError:
                raise
            except Exception as error:
                refusal = refusal_from(error, "building")
                is_failure = refusal.broken or extension.name.lower() in names
                outcome = f"{'FAILED' if is_failure else 'skipped'}: {refusal}"
                failed |= is_failure
            print(f"{extension.name:{width}}  {outcome}", flush=True)
    if not extensions:
        print("nothing needs building")
    return int(failed)


def _chosen(names: Sequence[str]) -> list[_Extension]:
    known = [*REGISTRY.all_extensions(), Probes()]
    if not names:
        disables = read_settings(None, None, None).disables
        return [found for found in known if found.support_jit and not disables(found.name)]

    def matches(extension: _Extension, name: str) -> bool:
        is_its_op = name == (REGISTRY.op_of(extension) or "").lower()
        return is_its_op or fnmatch.fnmatchcase(extension.name.lower(), name)

    for name in names:
        if not any(matches(extension, name) for extension in known):
            hint = suggestion(name, [*REGISTRY.ops(), *(extension.name for extension in known)])
            raise ValueError(f"{name!r} is neither an op nor an extension{hint}")
    return [found for found in known if found.support_jit and any(matches(found, n) for n in names)]


def _build(extension: _Extension, all_isas: bool) -> str:
    if refusals := availability(extension, this_machine()):
        raise RefusalError(refusals[0])
    before, cache = extension._build_state(), cache_state()
    ours = (
        isinstance(extension, _CppExtension)
        and type(extension).build_jit is _CppExtension.build_jit
    )
    if ours and before == "jit" and not cache.writable:
        fix = "set KERNEL_LOADER_CACHE to a folder of your own"
        raise RefusalError(Refusal(f"the cache {cache.folder} {cache.problem}", fix, broken=True))
    extension.build_jit()
    if ours and extension._build_state() == "jit":
        raise RefusalError(Refusal(f"it could not be stored in {cache.folder}", broken=True))
    if all_isas and isinstance(extension, _CppExtension) and extension.for_each_isa:
        return f"ready for {', '.join(_build_each_isa(extension))}"
    return _OUTCOMES.get(before or "", "built")


def _build_each_isa(extension: _CppExtension) -> Iterator[str]:
    for spec in extension.build_aot():
        try:
            jit.fill_cache(spec)
        except IsaRefusedError as error:
            announce(f"leaving out {spec.title}: {error}")
        except BuildError as error:
            raise RefusalError(Refusal(error.reason, error.fix, broken=True)) from None
        else:
            yield str(spec.isa)


@contextlib.contextmanager
def _compiling_allowed() -> Iterator[None]:
    """An image sets KERNEL_LOADER_JIT=0 for its users, and fills its cache with this command."""
    given = os.environ.pop("KERNEL_LOADER_JIT", None)
    try:
        yield
    finally:
        if given is not None:
            os.environ["KERNEL_LOADER_JIT"] = given
