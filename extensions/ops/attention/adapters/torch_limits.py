"""What torch's own CUDA attention kernels take, by GPU. Importing this needs no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Device, Machine
from kernel_loader.extensions.core.requirements import release
from kernel_loader.extensions.ops.attention.adapters.dao_generations import gpu_of, widest_head

_CUDNN_MAJORS = (9, 10)
_CUDNN_SINCE = (2, 9)  # an earlier torch puts it last
_FAULTY_CUDNN = 91500  # and older: torch no longer prefers these
_FAULTY_DECODE, _FAULTY_DECODE_MAJORS = range(91900, 92501), (10, 11)  # wrong for one query
_ONLY_IN_FLASH = ("window", "packed", "padded", "sinks", "return_lse")
_NOT_IN_CUDNN = ("window", "packed", "padded", "softcap", "alibi", "dropout", "deterministic")


class Reach(NamedTuple):
    flash: bool
    small_memory: bool  # too little shared memory for flash's backward at some head sizes
    cudnn_is_first: bool  # torch may prefer it here
    cudnn: bool  # and we may too
    cudnn_decodes: bool

    def flash_takes(self, head_size: int, trains: bool, drops: bool) -> bool:
        if trains and self.small_memory and head_size > 192 and (head_size <= 224 or drops):
            return False
        return self.flash and head_size <= 256


def reach_of(gpu: Device, machine: Machine) -> Reach:
    import torch

    capability = gpu.capability or (0, 0)
    is_first = capability[0] in _CUDNN_MAJORS and release(torch.__version__) >= _CUDNN_SINCE
    version = machine.cudnn_version
    return Reach(
        flash=capability >= (8, 0) and machine.torch_has_flash,
        small_memory=capability not in ((8, 0), (9, 0), (10, 0), (10, 3)),
        cudnn_is_first=is_first,
        cudnn=is_first and (version is None or version > _FAULTY_CUDNN),
        cudnn_decodes=capability[0] not in _FAULTY_DECODE_MAJORS or version not in _FAULTY_DECODE,
    )


def refusals(call: Call, machine: Machine) -> Iterator[str]:
    gpu, has = gpu_of(call, machine), set(call.features)
    if call.dtype == "bfloat16" and (gpu.capability or (0, 0)) < (8, 0):
        yield f"does not support bfloat16 on {gpu}"
    needs = ", ".join(feature for feature in _ONLY_IN_FLASH if feature in has)
    if not needs:
        return
    reach, widest = reach_of(gpu, machine), widest_head(call)
    if not reach.flash:
        yield f"{needs} needs torch's flash kernel, which this torch lacks for {gpu}"
    elif call.dtype == "float32" or has & {"bool_mask", "float_mask"}:
        yield f"{needs} needs torch's flash kernel, which takes neither float32 nor a mask"
    elif not reach.flash_takes(widest, "backward" in has, "dropout" in has):
        yield f"{needs} needs torch's flash kernel, which refuses head size {widest} for this call"


def suits_cudnn(call: Call, machine: Machine) -> bool:
    """Whether its shape could earn cuDNN, which beats flash-attn 2's algorithm on these GPUs."""
    plain = call.dtype != "float32" and not any(f in _NOT_IN_CUDNN for f in call.features)
    return plain and reach_of(gpu_of(call, machine), machine).cudnn
