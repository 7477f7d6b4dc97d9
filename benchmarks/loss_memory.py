"""Peak memory of `linear_cross_entropy` beside the unfused loss, forward and backward.

    python benchmarks/loss_memory.py [--tokens 4096] [--dtype float32]

Each runs in a process of its own. The figure is how far the resident set rises above what the
inputs take, so it includes the gradients. Linux only.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.losses import samples


def mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def peak(name: str, tokens: int, dtype: str) -> float:
    loss = samples.unfused if name == "eager" else KernelLoader().load(name)

    def arguments(count: int, classes: int) -> dict[str, object]:
        case = samples.head("memory", (count,), samples.WIDTH, classes, ignored=0.0)
        return with_grad(case.arguments(dtype), case.grad)

    loss(**arguments(8, 8)).backward()  # so that loading code is not counted
    inputs = arguments(tokens, samples.CLASSES)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = mebibytes("VmRSS")
    loss(**inputs).backward()
    return mebibytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=samples.TOKENS)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    options = parser.parse_args()
    peaks = {}
    for name in ("eager", "linear_cross_entropy_cpu"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[name] = round(pool.submit(peak, name, options.tokens, options.dtype).result())
    share = round(peaks["linear_cross_entropy_cpu"] / peaks["eager"], 3)
    print(json.dumps(vars(options) | {"peak_mib": peaks, "share_of_eager": share}, indent=2))


if __name__ == "__main__":
    main()
