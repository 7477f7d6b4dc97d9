"""Which GPU architectures to compile for, and which GPUs the result runs on."""

import os
import re
from collections.abc import Iterable, Sequence

from kernel_loader.op_builder.environment import SettingError, read_switch
from kernel_loader.op_builder.errors import BuildError
from kernel_loader.op_builder.spec import Cuda

Capability = tuple[int, int]

DEFAULT_ARCHITECTURES = ("8.0", "9.0+PTX")  # every toolkit since 11.8 has both

_ARCHITECTURE = re.compile(r"(\d+)\.(\d)([af]?)(\+PTX)?")
_CHOOSING_FLAGS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")
_FAMILIES = {  # the names that torch accepts in TORCH_CUDA_ARCH_LIST
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def forced() -> bool:
    return read_switch("FORCE_CUDA", False)


def visible_gpus() -> tuple[Capability, ...]:
    try:
        import torch
    except ImportError:  # an isolated build
        return ()
    if torch.version.hip or not torch.cuda.is_available():
        return ()
    found = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return tuple(sorted(found))


def choose_architectures(nvcc_flags: Sequence[str], gpus: tuple[Capability, ...]) -> Cuda:
    """Those of the flags, else of TORCH_CUDA_ARCH_LIST, else of the GPUs, else the default."""
    if any(flag.startswith(_CHOOSING_FLAGS) for flag in nvcc_flags):
        return Cuda(())
    if listed := _listed_architectures():
        covered = tuple(gpu for gpu in gpus if covers(listed, gpu))
        if gpus and not covered and not forced():
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST is {' '.join(listed)}, which no GPU here can run",
                f"add {_spell(gpus[-1])} to it, or unset it",
            )
        return Cuda(listed, covered, pinned=True)
    if not gpus:
        return Cuda(DEFAULT_ARCHITECTURES)
    return Cuda((*map(_spell, gpus[:-1]), f"{_spell(gpus[-1])}+PTX"), gpus)


def covers(architectures: Sequence[str], gpu: Capability) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    for capability, suffix, ptx in _parse(architectures):
        reaches = gpu[0] == capability[0] or (ptx and not suffix)
        if gpu == capability or (gpu > capability and reaches and suffix != "a"):
            return True
    return not architectures


def architecture_flags(architectures: Sequence[str]) -> list[str]:
    flags = []
    for (major, minor), suffix, ptx in _parse(architectures):
        number = f"{major}{minor}{suffix}"
        kinds = ("sm", "compute") if ptx else ("sm",)
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return flags


def _listed_architectures() -> tuple[str, ...]:
    given = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    words = re.findall(r"[^;,\s]+", "" if given == "native" else given)
    listed = [name for word in words for name in _FAMILIES.get(word, word).split()]
    if not all(map(_ARCHITECTURE.fullmatch, listed)):
        raise SettingError(f"TORCH_CUDA_ARCH_LIST is {given!r}; use a list such as '8.0;9.0+PTX'")
    return tuple(sorted(set(listed)))


def _parse(architectures: Sequence[str]) -> Iterable[tuple[Capability, str, bool]]:
    for match in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        yield (int(match[1]), int(match[2])), match[3], bool(match[4])


def _spell(gpu: Capability) -> str:
    return f"{gpu[0]}.{gpu[1]}"
