"""Whether torch is simply running, or one of its tools is tracing or transforming the call."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from kernel_loader.extensions.core.torch_private import (
    constant_result,
    dispatch_mode_stack,
    dispatch_modes,
    functorch_active,
    fx_mode,
    has_fake_mode,
    has_modes_before_dispatch,
    has_storage,
    in_forward_ad,
    is_functionalizing,
    is_zero_tensor,
    jit_node_of,
    jit_tracing,
    profiling,
)

_SCALAR_TYPES = frozenset((type(None), bool, int, float, str))  # isinstance(x, Tensor) is slow


def is_unobserved(values: Iterable[Any]) -> bool:
    """Whether a kernel may use these tensors' memory directly, unseen by torch's dispatcher."""
    if is_compiling() or dispatch_modes() or functorch_active() or jit_tracing() or profiling():
        return False
    return not has_modes_before_dispatch() and _have_plain_memory(values)


def _have_plain_memory(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            # Batched gradients have no storage, though no mode is active.
            if value.is_neg() or is_zero_tensor(value) or not has_storage(value):
                return False
        elif kind is list or kind is tuple:
            if not _have_plain_memory(value):
                return False
        elif kind not in _SCALAR_TYPES and isinstance(value, Tensor):
            return False
    return True


def wants_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def watcher() -> str | None:
    """The active tool, if any, that cannot see into a kernel, and so needs torch's own code."""
    if in_forward_ad():
        return "forward-mode AD"
    if is_dynamo_compiling():
        return exporting_onnx()
    if functorch_active() and is_functionalizing():
        return "functionalize"
    if dispatch_modes():
        modes = {type(mode).__module__ for mode in dispatch_mode_stack()}
        if "torch.utils.flop_counter" in modes:
            return "the flop counter"
    elif not jit_tracing():
        return None
    return exporting_onnx()


def is_traced() -> bool:
    """Whether a program is being recorded, in which a value read on the host would be fixed."""
    if is_compiling() or jit_tracing():
        return True
    return bool(dispatch_modes() or has_modes_before_dispatch()) and fx_mode() is not None


def can_read(tensor: Tensor) -> bool:
    """Whether it has values, and Python may act on them unrecorded."""
    if is_traced() or tensor.is_meta or type(tensor).__name__ == "FakeTensor":
        return False
    return not (dispatch_modes() and has_fake_mode())


def refuse_host_read(name: str, value: object) -> None:
    """Call before reading a tensor's values, which a tracer would keep as constants in silence.

    It passes those that are constants of the program anyway. torch.compile guards such a value or
    breaks its graph.
    """
    if is_dynamo_compiling() or not isinstance(value, Tensor):
        return
    if jit_tracing():
        varies = value.requires_grad or _varies_in_jit_graph(value)
    else:
        varies = (mode := fx_mode()) is not None and _varies_in_fx_graph(value, mode.tracer)
    if varies:
        raise RuntimeError(
            f"{name} is read on the host, so a traced program would keep its present value; "
            "it must not depend on the program's inputs"
        )


def _varies_in_jit_graph(tensor: Tensor) -> bool:
    last = jit_node_of(tensor)
    nodes = _ancestry(last, lambda node: [value.node() for value in node.inputs()])
    return any(node.kind() == "prim::Param" or node.isNondeterministic() for node in nodes)


def _varies_in_fx_graph(tensor: Tensor, tracer: Any) -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_slot  # a slow import

    if type(tensor) not in (Tensor, Parameter):  # a stand-in, which refuses by itself if it must
        return False
    if (slot := get_proxy_slot(tensor, tracer, None)) is None:
        return False
    nodes = _ancestry(slot.proxy.node, lambda node: node.all_input_nodes)
    random = torch.Tag.nondeterministic_seeded
    return any(n.op == "placeholder" or random in getattr(n.target, "tags", ()) for n in nodes)


def _ancestry(last: Any, inputs_of: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    seen, waiting = {last}, [last]
    while waiting:
        yield (node := waiting.pop())
        fresh = {*inputs_of(node)} - seen
        seen |= fresh
        waiting += fresh


@constant_result
def exporting_onnx() -> str | None:
    onnx = sys.modules.get("torch.onnx")
    return "ONNX export" if onnx and onnx.is_in_onnx_export() else None
