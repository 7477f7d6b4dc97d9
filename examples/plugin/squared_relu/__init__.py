"""Adds two ops. setup.py imports this module, so torch is imported late."""

from kernel_loader import Op, _CppExtension, _CudaExtension


class SquaredReluCpp(_CppExtension):
    name = "squared_relu_cpp"
    priority = 10
    devices = ("cpu",)
    dtypes = ("float32", "bfloat16", "float16")
    for_each_isa = True

    def sources_files(self) -> list[str]:
        return ["csrc/cpu.cpp"]

    def cxx_flags(self) -> list[str]:
        return ["-O3", "-fno-trapping-math"]  # lets g++ put comparisons in vectors


class RunningPeakCpp(SquaredReluCpp):
    name = "running_peak_cpp"
    op = "running_peak"

    def sources_files(self) -> list[str]:
        return ["csrc/running_peak.cpp"]


class SquaredReluCuda(_CudaExtension):
    name = "squared_relu_cuda"
    priority = 20
    devices = ("cuda",)
    dtypes = ("float32",)

    def sources_files(self) -> list[str]:
        return ["csrc/cuda.cu"]


SQUARED_RELU = Op(
    "squared_relu",
    [SquaredReluCpp, SquaredReluCuda],
    contract="squared_relu.contract",
    samples="squared_relu.contract",
)
RUNNING_PEAK = Op(
    "running_peak",
    [RunningPeakCpp],
    contract="squared_relu.peak_contract",
    samples="squared_relu.peak_contract",
    autocast=None,
    dtype_of="x",
    differentiable=False,
)
EXTENSIONS = (SQUARED_RELU, RUNNING_PEAK)
