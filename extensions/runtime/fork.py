"""Keeping torch's thread pool usable in a forked child. Importing this registers the hook.

A child inherits OpenMP's record of the pool but none of its threads, and would wait for them for
ever. So the pool is ended just before a fork, and each process starts another when it needs one.
"""

import os
import sys

_OMP_PAUSE_SOFT = 1  # keeps the settings, such as the number of threads


def _end_thread_pool() -> None:
    count_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    # On one thread torch never enters the pool, which may itself be left from an earlier fork.
    if count_threads is None or count_threads() == 1:
        return
    from kernel_loader.extensions.core.torch_private import openmp_function

    if pause := openmp_function("omp_pause_resource_all"):  # OpenMP 5
        pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_thread_pool)
