"""What flash-attn 2, 3 and 4 each serve, by version and GPU. Imports none of them, nor torch."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Device, Machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.core.requirements import AMD_ARCHS, Gpu, Package, release
from kernel_loader.op_builder.environment import read_switch

TRACING = "torch.compile"
_FA2_SINCE = {
    "window": "2.3",
    "alibi": "2.4",
    "deterministic": "2.4.1",
    "softcap": "2.6",
    "return_lse": "2.6",
    TRACING: "2.7",
}
_FA4_BETA = 43  # the earliest known to differentiate the lse and sinks
_SPLIT_HEAD = (192, 128)  # the one pair of unequal D and Dv with kernels of its own


class Generation(NamedTuple):
    number: int
    package: Package
    gpu: Gpu
    module: str

    def __str__(self) -> str:
        return f"flash-attn {self.number}"


FA2 = Generation(
    2,
    Package("flash-attn", at_least="2.1", fix="pip install flash-attn --no-build-isolation"),
    Gpu(at_least=(8, 0), amd=AMD_ARCHS),
    "flash_attn",
)
FA3 = Generation(
    3, Package("flash-attn-3"), Gpu(at_least=(8, 0), below=(10, 0)), "flash_attn_interface"
)
FA4 = Generation(4, Package("flash-attn-4"), Gpu(at_least=(8, 0), below=(13, 0)), "flash_attn.cute")
GENERATIONS = (FA2, FA3, FA4)


def jit_refusal() -> Refusal | None:
    allowed = read_switch("KERNEL_LOADER_JIT", True)
    return (
        None if allowed else Refusal("it compiles at run time, which KERNEL_LOADER_JIT=0 forbids")
    )


def _unmet(generation: Generation, machine: Machine) -> Refusal | None:
    if refusal := generation.package.unmet(machine, None):
        return refusal
    refusal = generation.gpu.unmet(machine, None)
    if generation is FA4:
        refusal = refusal or jit_refusal()
    return refusal and Refusal(f"{generation}: {refusal}")


class AnyGeneration:
    """A requirement. Only metadata tells them apart: with 4 alone, `import flash_attn` works."""

    def unmet(self, machine: Machine, call: Call | None) -> Refusal | None:
        if call is not None or usable(machine):
            return None
        present = [g for g in GENERATIONS if _version(g, machine) is not None]
        if not present:
            return Refusal("package flash-attn (2, 3 or 4) is not installed", FA2.package.fix)
        return Refusal("; ".join(str(_unmet(generation, machine)) for generation in present))

    def __str__(self) -> str:
        return f"{FA2.package}, {FA3.package} or {FA4.package}"


def usable(machine: Machine) -> list[Generation]:
    """Those that are installed and suit one of the machine's GPUs."""
    return [generation for generation in GENERATIONS if not _unmet(generation, machine)]


def judge(call: Call, machine: Machine) -> dict[Generation, list[str]]:
    """The usable generations, best first for the call's GPU, each with its reasons to refuse."""
    device = gpu_of(call, machine)
    order = {9: (FA3, FA4, FA2), 10: (FA4, FA2, FA3), 11: (FA4, FA2, FA3)}
    wanted = {*call.features, *([TRACING] if call.size is None else [])}
    verdicts = {}
    for generation in sorted(usable(machine), key=order.get(_major(device), GENERATIONS).index):
        limits = {FA2: _limits_of_2, FA3: _limits_of_3, FA4: _limits_of_4}[generation]
        lacks = limits(wanted, call, device, _version(generation, machine) or "")
        verdicts[generation] = [f"{generation} does not support {what}" for what in lacks]
        if not generation.gpu.suits(device):
            verdicts[generation] = [f"{generation} does not run on {device}"]
        elif generation is FA4 and len({gpu.capability for gpu in machine.devices("cuda")}) > 1:
            verdicts[generation] = [f"{generation} compiles for one kind of GPU in a process"]
    return verdicts


def gpu_of(call: Call, machine: Machine) -> Device:
    unknown = Device("cuda", call.device_index or 0, "an unidentified GPU")
    return machine.device("cuda", call.device_index) or unknown


def keeps_head_sizes(generation: Generation, call: Call, device: Device) -> bool:
    """Whether D and Dv may stay unequal; otherwise the smaller is padded."""
    majors = {FA2: (), FA3: (9,), FA4: (9, 10, 11)}[generation]
    if generation is FA4 and {"gqa", "backward"} <= set(call.features):
        majors = (10, 11)  # its sm90 backward takes grouped heads only if D = Dv
    return call.limit("head_dims") == _SPLIT_HEAD and _major(device) in majors


def widest_head(call: Call) -> int:
    return max(call.limit("head_dims"), default=0)


def lacks_dropout_backward(call: Call, device: Device) -> bool:
    """flash-attn 2 has too little shared memory for it, and then leaves the gradients unwritten."""
    small = device.capability not in (None, (8, 0), (9, 0), (10, 0))
    return small and widest_head(call) > 192 and {"dropout", "backward"} <= set(call.features)


def _limits_of_2(wanted: set[str], call: Call, device: Device, version: str) -> Iterator[str]:
    for feature, since in _FA2_SINCE.items():
        if feature in wanted and release(version) < release(since):
            yield f"{feature} before {since} (found {version})"
    if {"softcap", "backward"} <= wanted and release(version) < (2, 6, 2):
        yield f"softcap with backward before 2.6.2 (found {version})"
    yield from sorted(wanted & {"sinks"})
    # Its backward ignores the lse's gradient, and its causal ALiBi shifts the lse.
    for pair in (("return_lse", "backward"), ("return_lse", "alibi"), ("softcap", "dropout")):
        if wanted.issuperset(pair):
            yield " with ".join(pair)
    if "softcap" in wanted and device.capability is None:
        yield "softcap on ROCm, where it ignores the option"
    if lacks_dropout_backward(call, device):
        yield f"backward with dropout above head size 192 on {device}"
    elif "backward" in wanted and widest_head(call) > 192 and release(version) < (2, 5, 5):
        yield f"backward above head size 192 before 2.5.5 (found {version})"


def _limits_of_3(wanted: set[str], call: Call, device: Device, version: str) -> Iterator[str]:
    yield from sorted(wanted & {"dropout", "alibi", "sinks"})
    if {"return_lse", "backward"} <= wanted:
        yield "return_lse with backward"
    if "deterministic" in wanted and widest_head(call) > 192:
        yield "deterministic mode above head size 192"
    if _beta(version) is not None:  # builds with and without these all call themselves 3.0.0b1
        for feature in sorted(wanted & {"return_lse", TRACING}):
            yield f"{feature} before 3.0.0 (found {version})"


def _limits_of_4(wanted: set[str], call: Call, device: Device, version: str) -> Iterator[str]:
    yield from sorted(wanted & {"dropout", "alibi", TRACING})
    major, widest, beta = _major(device), widest_head(call), _beta(version)
    if major in (8, 12):
        missing = {"softcap", "sinks", "backward" if major == 8 else "deterministic"}
        yield from (f"{feature} on {device}" for feature in sorted(wanted & missing))
    own_kernel = widest == 256 and major in (10, 11)
    if widest > 128 and major != 9 and not (own_kernel or keeps_head_sizes(FA4, call, device)):
        yield f"head size {widest} on {device}"
    if "backward" in wanted and release(version) == (4, 0, 0) and (beta or _FA4_BETA) < _FA4_BETA:
        late = {"return_lse", "sinks", *(("window", "deterministic") if own_kernel else ())}
        for feature in sorted(wanted & late):
            yield f"{feature} with backward before 4.0.0b{_FA4_BETA} (found {version})"


def _version(generation: Generation, machine: Machine) -> str | None:
    return machine.package_version(generation.package.distribution)


def _major(device: Device) -> int:
    return device.capability[0] if device.capability else 0


def _beta(version: str) -> int | None:
    found = re.match(r"[\d.]+b(\d+)", version)
    return int(found[1]) if found else None
