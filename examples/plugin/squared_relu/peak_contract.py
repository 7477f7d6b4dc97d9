"""What `running_peak` means. It updates a state, as when calibrating for quantization."""

import torch

from kernel_loader.testing import Case
from squared_relu import RUNNING_PEAK


@RUNNING_PEAK.reference
def running_peak(x: torch.Tensor, peak: torch.Tensor) -> None:
    """Raises each element of `peak` to the largest magnitude in that column of `x`."""
    if len(x):
        peak.copy_(torch.maximum(peak, x.abs().amax(0)))


@RUNNING_PEAK.check
def check(x: torch.Tensor, peak: torch.Tensor) -> None:
    if x.dim() != 2 or peak.shape != x.shape[1:]:
        raise ValueError("x must be a matrix, and peak must have one element for each column")
    if peak.dtype != torch.float32:
        raise TypeError(f"peak is {peak.dtype}; it must be float32")


@RUNNING_PEAK.outputs(writes=["peak"])
def outputs() -> None:
    return None


def case(name: str, rows: int, stride: int) -> Case:
    return Case(
        name,
        lambda draw: {"x": draw(rows, 67), "peak": draw(67, stride, dtype=torch.float32)[:, 0]},
    )


RUNNING_PEAK.samples([case("matrix", 7, 1), case("strided state", 3, 2), case("empty", 0, 1)])
