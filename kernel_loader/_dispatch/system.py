"""The versions and the CPU that a report or a measurement belongs to."""

import contextlib
import functools
import importlib.metadata
import platform
from typing import Any

from kernel_loader.op_builder.isa import architecture, chosen_isa


def describe_system() -> dict[str, Any]:
    return {"versions": versions(), "cpu": describe_cpu(chosen_isa())}


def describe_cpu(isa: str | None) -> dict[str, Any]:
    import torch

    threads = torch.get_num_threads()
    return {"name": cpu_name(), "architecture": architecture(), "isa": isa, "threads": threads}


def versions() -> dict[str, str]:
    import torch  # here, so that the report can tell of a torch that fails to import

    return {
        "kernel_loader": own_version(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
    }


@functools.cache
def own_version() -> str:
    try:
        return importlib.metadata.version("kernel-loader")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


@functools.cache
def cpu_name() -> str:
    """With the model's numbers, since virtual machines give many generations one name."""
    facts = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first core is enough
            key, _, value = line.partition(":")
            facts[key.strip()] = " ".join(value.split())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts)
    name = facts.get("model name") or architecture()
    return f"{name} ({numbers})" if numbers else name
