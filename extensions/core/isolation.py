"""Running real tensors in the middle of whatever the caller is tracing, recording or transforming.

A new thread would shed all this state at once, but could wait for ever on a lock of the caller's:
the compiler's, or that of a module being imported.
"""

import contextlib
from collections.abc import Iterator

import torch

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.torch_private import (
    may_hook_saved_tensors,
    without_dispatch_modes,
    without_function_modes,
    without_jit_tracing,
    without_transforms,
)
from kernel_loader.extensions.core.waiting import recording_for_a_graph


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Plain eager mode with gradients on, which leaves the random state as it was."""
    with (
        without_function_modes(),  # the default device is one
        without_dispatch_modes(),
        without_transforms(),
        without_jit_tracing(),
        recording_for_a_graph(False),
        _without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast("cpu"),
        without_autocast(device.type),
        _with_math_attention(),
        allowing_waits(),
        _keeping_random_state(device),
    ):
        yield


def _without_saved_tensor_hooks() -> contextlib.AbstractContextManager[None]:
    """Activation checkpointing counts what is saved, and would not find it again in the replay."""
    if not may_hook_saved_tensors():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)


@contextlib.contextmanager
def _with_math_attention() -> Iterator[None]:
    """The caller may have limited torch to a kernel that suits its own call, but not ours."""
    enabled = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_math_sdp(enabled)


@contextlib.contextmanager
def allowing_waits() -> Iterator[None]:
    """Comparing results waits for the GPU, which the sync debug mode would call a fault."""
    with contextlib.ExitStack() as restore:
        if torch.cuda.is_initialized() and (mode := torch.cuda.get_sync_debug_mode()):
            restore.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode("default")
        yield


@contextlib.contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if backend is not None and hasattr(backend, "get_rng_state"):
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield
