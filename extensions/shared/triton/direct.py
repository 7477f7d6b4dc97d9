"""Starting a compiled kernel as Triton itself does, once it has found the one for its arguments.

Those steps are private to Triton, so any release whose source we have not read launches as usual.
So does AMD's backend, which also compiles for the size of a tensor's storage.
"""

import functools
from typing import Any

import triton

from kernel_loader.extensions.core.requirements import release
from kernel_loader.extensions.core.torch_private import without_function_modes
from kernel_loader.extensions.runtime import kept

_KNOWN_RELEASES = ((3, 4), (3, 5), (3, 6), (3, 7))
_NO_HOOKS = (None, None, None)  # their metadata, and those before and after


def run_recorded(
    kernel: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **named: Any
) -> None:
    """`kernel.run`, of which the thread's recorder is told."""
    assert kept.thread.recorder
    with without_function_modes():
        compiled = kernel.run(*arguments, grid=grid, warmup=warmup, **named)
        is_known = _is_known(kernel, compiled)
        kept.thread.recorder.add(
            _start(kernel, compiled, grid, arguments, named) if is_known else None
        )


def _is_known(kernel: Any, compiled: Any) -> bool:
    if release(triton.__version__)[:2] not in _KNOWN_RELEASES:
        return False
    if type(kernel) is not triton.JITFunction or kernel.pre_run_hooks:
        return False
    is_loaded = type(compiled) is triton.compiler.CompiledKernel
    return is_loaded and bool(compiled.metadata.target.backend == "cuda")


def _start(
    kernel: Any, compiled: Any, grid: tuple[int, ...], arguments: Any, named: dict[str, Any]
) -> kept.Start:
    """It takes every parameter by place, and skips those that were compiled in."""
    own = {name: value for name, value in named.items() if name in kernel.signature.parameters}
    bound = kernel.signature.bind(*arguments, **own)
    bound.apply_defaults()
    driver = triton.runtime.driver.active
    stream = functools.partial(_stream, driver, driver.get_current_device())
    given = (compiled.function, compiled.packed_metadata, *_NO_HOOKS, *bound.arguments.values())
    return kept.Start(compiled.run, (*grid, 1, 1)[:3], stream, given, compiled)


def _stream(driver: Any, device: int) -> int | None:
    """None if another device is current, or a profiler has hooks. From 3.5 those are chains."""
    before, after = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    if getattr(before, "calls", before) or getattr(after, "calls", after):
        return None
    return driver.get_current_stream(device) if driver.get_current_device() == device else None


_knobs = triton.knobs.runtime
