"""Gathering the report. It builds and loads nothing, and lists what fails as a problem."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from kernel_loader._dispatch import system
from kernel_loader._dispatch.misspelling import misspelt_names
from kernel_loader._dispatch.ranking import (
    HARDWARE_CHECK,
    Verdict,
    availability,
    in_rank_order,
    priority_on,
)
from kernel_loader._dispatch.registry import REGISTRY, instantiate
from kernel_loader._dispatch.settings import Patterns, Settings, read_patterns, unmatched_patterns
from kernel_loader._dispatch.tuning import store
from kernel_loader._dispatch.tuning.evidence import UNTUNED, Tuning
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import ACCELERATOR_TYPES, this_machine
from kernel_loader.extensions.core.refusal import Refusal, refusal_from
from kernel_loader.op_builder import cache, isa, toolchain
from kernel_loader.op_builder.environment import SettingError, read_switch

FORMAT = 1
Facts = dict[str, Any]

_SWITCHES = ("STRICT", "SELF_CHECK", "JIT", "TUNING")
_BUILD_VARIABLES = (
    "CXX",
    "CXXFLAGS",
    "MAX_JOBS",
    "CUDA_HOME",
    "TORCH_CUDA_ARCH_LIST",
    "FORCE_CUDA",
)
_FAILURES = (Exception, SystemExit)  # a plugin may call sys.exit


def gather(
    prefer: Patterns = None, disable: Patterns = None, listed: Mapping[str, Sequence[Any]] = {}
) -> Facts:
    """`listed` has the extensions that a loader subclass keeps for itself, by its name."""
    problems: list[str] = []
    facts: Facts = {"format": FORMAT, "environment": _environment()}
    for section, find in _SECTIONS.items():
        facts[section] = None
        with _noting(problems, section):
            facts[section] = find()
    for check in (isa.chosen_isa, toolchain.max_jobs):
        with _noting(problems, "a setting"):
            check()
    for switch in _SWITCHES:
        with _noting(problems, "a setting"):
            read_switch(f"KERNEL_LOADER_{switch}", True)
    for kind in ACCELERATOR_TYPES:
        if error := this_machine().probe_error(kind):
            problems.append(f"looking for {kind} devices failed: {error}")
    tuning, facts["tuning"] = UNTUNED, None
    with _noting(problems, "the tuning file"):
        stored, followed = store.find(), read_switch("KERNEL_LOADER_TUNING", True)
        ignored = stored.problem if followed else "KERNEL_LOADER_TUNING is off"
        facts["tuning"] = {"file": stored.path, "ignored": ignored if stored.path else None}
        tuning = stored.tuning if followed else UNTUNED
        facts["tuning"]["outdated"] = tuning.outdated()

    settings = Settings(read_patterns("prefer", prefer), read_patterns("disable", disable))
    facts["ops"], facts["extensions"] = [], []
    for op, extensions in (_extensions_by_op(problems) | dict(listed)).items():
        with _noting(problems, f"the extensions of {op}"):
            entries = _ranked_entries(op, [*map(instantiate, extensions)], settings, problems)
            winner = next(
                (e["name"] for e in entries if e["available"] and not e["disabled"]), None
            )
            facts["ops"].append({"name": op, "winner": winner, "tuned": tuned_classes(tuning, op)})
            facts["extensions"] += entries
    problems += unmatched_patterns(settings, [entry["name"] for entry in facts["extensions"]])
    return facts | {"problems": list(dict.fromkeys(problems))}


def narrowed(facts: Facts, ops: Collection[str]) -> Facts:
    return facts | {
        "ops": [op for op in facts["ops"] if op["name"] in ops],
        "extensions": [entry for entry in facts["extensions"] if entry["op"] in ops],
    }


def tuned_classes(tuning: Tuning, op: str) -> list[Facts]:
    return [choice._asdict() | {"features": list(choice.features)} for choice in tuning.choices(op)]


@contextlib.contextmanager
def _noting(problems: list[str], subject: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        problems.append(str(error))
    except _FAILURES as error:
        problems.append(f"reading {subject} failed: {type(error).__name__}: {error}")


def _environment() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.startswith("KERNEL_LOADER_"))
    return {name: os.environ[name] for name in (*names, *_BUILD_VARIABLES) if os.environ.get(name)}


def _cpu() -> Facts:
    chosen = None
    with contextlib.suppress(SettingError):  # listed among the problems
        chosen = isa.chosen_isa()
    return system.describe_cpu(chosen) | {"supported_isas": list(isa.supported_isas())}


def _devices() -> list[Facts]:
    return [{"device": f"{d.type}:{d.index}", "name": str(d)} for d in this_machine().accelerators]


def _compilers() -> Facts:
    found = {"cxx": toolchain.find_cxx(), "nvcc": toolchain.find_nvcc()}
    described = {k: c and {"command": str(c), "version": c.version()} for k, c in found.items()}
    return described | {"ninja": toolchain.find_ninja()}


_SECTIONS: dict[str, Callable[[], object]] = {
    "versions": system.versions,
    "cpu": _cpu,
    "devices": _devices,
    "compilers": _compilers,
    "cache": lambda: cache.cache_state()._asdict(),
}


def _extensions_by_op(problems: list[str]) -> dict[str, Sequence[_Extension]]:
    """An extension that belongs to no op stands for itself."""
    found: dict[str, Sequence[_Extension]] = {}
    ops = list(builtin_ops())
    with _noting(problems, "the plugins"):
        ops = REGISTRY.ops()
        for plugin, error in REGISTRY.broken_plugins().items():
            problems.append(f"plugin {plugin} failed to load: {' '.join(error.split())}")
        problems += misspelt_names()
    for op in ops:
        with _noting(problems, f"the extensions of {op}"):
            found[op] = REGISTRY.extensions(op)
    with _noting(problems, "the plugins"):
        found |= {e.name: [e] for e in REGISTRY.without_op()}
    return found


def _ranked_entries(
    op: str, extensions: Sequence[_Extension], settings: Settings, problems: list[str]
) -> list[Facts]:
    entries = []
    for verdict in in_rank_order((_verdict(e, problems) for e in extensions), settings):
        extension, refusals = verdict.extension, verdict.refusals
        build = "jit" if extension.support_jit else None
        with _noting(problems, f"the build of {extension.name}"):
            build = extension._build_state()
        fixes = dict.fromkeys(refusal.fix for refusal in refusals if refusal.fix)
        entries.append(
            {
                "name": extension.name,
                "op": op,
                "priority": _plain_number(extension.priority),
                "support_aot": bool(extension.support_aot),
                "support_jit": bool(extension.support_jit),
                "available": not refusals,
                "reason": "; ".join(refusal.reason for refusal in refusals) or None,
                "fix": "; ".join(fixes) or None,
                "build": build,
                "no_hardware": verdict.lacks_hardware,
                "disabled": settings.disables(extension.name),
            }
        )
    return entries


def _verdict(extension: _Extension, problems: list[str]) -> Verdict:
    try:
        refusals = availability(extension, this_machine())
    except SettingError as error:
        refusals = (Refusal(str(error)),)
    except _FAILURES as error:
        refusals = (refusal_from(error, HARDWARE_CHECK),)
    problems += [f"{extension.name}: {r}" for r in refusals if r.reason.startswith(HARDWARE_CHECK)]
    return Verdict(extension, priority_on(extension, this_machine()), refusals)


def _plain_number(number: float) -> float:
    """JSON cannot hold every kind of number that a priority may be."""
    return int(number) if float(number).is_integer() else float(number)
