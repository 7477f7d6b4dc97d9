"""The independent formulas, sample calls and benchmarks of the family's ops."""

from kernel_loader.extensions.ops.attention import (
    FLASH_ATTENTION,
    KV_CACHE_WRITE,
    LATENT_ATTENTION,
    PAGED_ATTENTION,
)
from kernel_loader.extensions.ops.attention.samples import (
    benchmarks,
    cache_write,
    cases,
    gpu_benchmarks,
    latent,
    paged,
    textbook,
)

FLASH_ATTENTION.samples(
    cases.CASES,
    formula=textbook.textbook,
    probe=cases.probe,
    benchmarks=(*benchmarks.BENCHMARKS, *gpu_benchmarks.GPU_BENCHMARKS),
    random={"dropout_p": 0.5},
)
for op, module in (
    (PAGED_ATTENTION, paged),
    (KV_CACHE_WRITE, cache_write),
    (LATENT_ATTENTION, latent),
):
    op.samples(
        module.CASES, formula=module.textbook, probe=module.probe, benchmarks=module.BENCHMARKS
    )
