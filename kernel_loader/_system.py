"""The versions and the CPU that a report or a measurement belongs to."""

import contextlib
import functools
import importlib.metadata
import platform
from typing import Any

import torch

from kernel_loader.op_builder.isa import architecture, chosen_isa


def describe_system() -> dict[str, Any]:
    cpu = {"name": cpu_name(), "architecture": architecture(), "isa": chosen_isa()}
    return {"versions": versions(), "cpu": cpu | {"threads": torch.get_num_threads()}}


def versions() -> dict[str, str]:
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
