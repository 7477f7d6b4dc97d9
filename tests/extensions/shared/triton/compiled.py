"""What a Triton kernel that was compiled for a GPU, and never run, shows of its speed."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    triton: tuple  # backend, architecture and warp size
    processors: int
    shared_bytes: int  # the least in its family
    matrix_instruction: str


TARGETS = {
    "sm80": Target(("cuda", 80, 32), 108, 99 * 1024, "mma.sync"),
    "sm90": Target(("cuda", 90, 32), 132, 227 * 1024, "wgmma"),
    "gfx942": Target(("hip", "gfx942", 64), 304, 64 * 1024, "v_mfma"),
}


def assembly(kernel):
    return kernel.asm["ptx" if "cubin" in kernel.asm else "amdgcn"]


def spilled_bytes(kernel):
    """For each thread."""
    if "cubin" not in kernel.asm:
        return int(re.findall(r"; ScratchSize: (\d+)", assembly(kernel))[-1])  # helpers come first
    usage = resource_usage(kernel)
    return usage["STACK"] + usage["LOCAL"]


def resource_usage(kernel):
    """Of a kernel for NVIDIA, by cuobjdump's names, such as REG."""
    printed = _dumped(kernel, "cuobjdump", "-res-usage")
    return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", printed)}


def longest_loop(kernel):
    """The machine instructions of a kernel for NVIDIA, from a label to a jump back to it."""
    labels, loops = {}, [[]]
    lines = re.findall(
        r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*);", _dumped(kernel, "nvdisasm", "-c"), re.M
    )
    instructions = []
    for label, instruction in lines:
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (jump := re.search(r"BRA .*\((\.L\w+)\)", instruction)) and jump[1] in labels:
            loops.append(instructions[labels[jump[1]] :])
    return max(loops, key=len)


def _dumped(kernel, tool, option):
    import triton

    path = Path(triton.__file__).parent / "backends/nvidia/bin" / tool
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        return subprocess.check_output(
            [path, option, binary.name], text=True, stderr=subprocess.PIPE
        )


def has_wide_loads(kernel):
    """Of 16 bytes from global memory, into registers or shared memory."""
    nvidia = r"ld\.global\S*\.(v4\.\w32|v2\.\w64)|cp\.async\.cg\.shared\.global|cp\.async\.bulk"
    return bool(re.search(f"{nvidia}|(global|buffer)_load_dwordx4", assembly(kernel)))


def has_wide_stores(kernel):
    nvidia = r"st\.global\S*\.(v4\.\w32|v2\.\w64)"
    return bool(re.search(f"{nvidia}|(global|buffer)_store_dwordx4", assembly(kernel)))


def assert_fits(kernel, target, spills=0):
    assert spilled_bytes(kernel) <= spills, f"{kernel.name} spills registers"
    assert kernel.metadata.shared <= TARGETS[target].shared_bytes, kernel.name
