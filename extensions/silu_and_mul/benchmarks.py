"""`silu_and_mul` beside torch's activation and product."""

from kernel_loader.extensions.gated.samples import benchmark_case
from kernel_loader.extensions.rowwise.samples import benchmarks
from kernel_loader.extensions.silu_and_mul.reference import silu_and_mul

BENCHMARKS = benchmarks("silu_and_mul", benchmark_case(), silu_and_mul, copies=1.5)
