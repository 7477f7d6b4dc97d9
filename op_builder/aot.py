"""Compiling libraries into a package, under the keys and digests that `jit` looks for."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait

from kernel_loader.op_builder.build import private_folder
from kernel_loader.op_builder.compiler import compile_library
from kernel_loader.op_builder.deadline import Deadline
from kernel_loader.op_builder.errors import IsaRefusedError, announce
from kernel_loader.op_builder.spec import BuildSpec
from kernel_loader.op_builder.store import Entry
from kernel_loader.op_builder.toolchain import max_jobs, toolchain_for


def prebuild(targets: Sequence[tuple[BuildSpec, str]]) -> None:
    """Build each description into its `_prebuilt` folder. Stops at the first failure."""
    jobs, targets = max_jobs(), [*dict.fromkeys(targets)]  # extensions may share a library
    jobs_each = max(jobs // max(len(targets), 1), 1)
    pool, stopped = ThreadPoolExecutor(jobs), threading.Event()
    try:
        builds = [pool.submit(_prebuild_one, *target, jobs_each, stopped) for target in targets]
        for build in wait(builds, return_when=FIRST_EXCEPTION).done:
            build.result()
    finally:
        stopped.set()  # Ctrl-C reaches only this thread
        pool.shutdown(cancel_futures=True)


def _prebuild_one(spec: BuildSpec, destination: str, jobs: int, stopped: threading.Event) -> None:
    def end_if_stopped() -> None:
        if stopped.is_set():
            raise CancelledError

    toolchain, sources = toolchain_for(spec.uses_cuda, bool(spec.abi), spec.target), spec.scan()
    announce(f"compiling {spec.title}")
    deadline = Deadline(spec.title)
    with private_folder() as folder:
        try:
            binary = compile_library(
                spec, sources, toolchain, folder, jobs, deadline, end_if_stopped
            )
        except IsaRefusedError as error:
            announce(f"leaving out {spec.title}: {error}")
        else:
            entry = Entry(os.path.join(destination, spec.prebuilt_name(sources)))
            entry.publish(binary, toolchain.identity())
