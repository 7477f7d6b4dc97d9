"""Making a native kernel a torch operator: traceable, differentiable, and cheap in eager mode."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

Function = Callable[..., Any]

# torch looks up the module that registers an op; unless told, inspect searches every loaded one.
getattr(inspect, "modulesbyfile", {})[__file__] = __name__

_LIBRARY = torch.library.Library("kernel_loader", "FRAGMENT")
_SCALAR_TYPES = frozenset((type(None), bool, int, float))  # isinstance(x, Tensor) is slow
_functorch_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_profiling = torch._C._autograd._profiler_enabled


def is_plain_eager(*args: Any) -> bool:
    """Whether a kernel may read these tensors' memory directly, unseen by torch."""
    if is_compiling() or _dispatch_modes() or _functorch_active() or _jit_tracing() or _profiling():
        return False
    for arg in args:
        if type(arg) is Tensor or type(arg) is Parameter:
            if arg.is_neg() or arg._is_zerotensor() or (arg.requires_grad and is_grad_enabled()):
                return False
        elif type(arg) not in _SCALAR_TYPES and isinstance(arg, Tensor):
            return False
    return True


def define_op(
    schema: str,
    run: Function,
    fake: Function,
    *,
    save: Function | None = None,
    backward: Function | None = None,
    no_gradient: str = "it is for inference",
) -> Function:
    """Register `torch.ops.kernel_loader.<schema>`, and return the fastest safe way to call it.

    `run` gets real CPU tensors. `fake` returns empty outputs with the same sizes and strides.
    `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as for an autograd.Function.
    Without them, differentiating raises an error that ends in `no_gradient`.
    Arguments that the schema marks as written, `Tensor(a!)`, get their version bumped.
    """
    name = schema[: schema.index("(")]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.kernel_loader, name).default
    written = [i for i, arg in enumerate(op._schema.arguments) if arg.is_write]
    if written:
        run = _bumping_versions(run, written)
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(op, _on_one_device(fake), lib=_LIBRARY)
    backward = backward or _refusing(f"{name} cannot be differentiated: {no_gradient}")
    transformable = op
    if not written:
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
        transformable = _as_function(name, op, save, backward)

    def call(*args: Any) -> Any:
        if is_compiling():
            return op(*args)
        if is_plain_eager(*args):
            return run(*args)
        return transformable(*args) if _functorch_active() else op(*args)

    return call


def define_backward_op(op: str, schema: str, run: Function, fake: Function) -> Function:
    """The kernel that computes an op's gradients."""
    reason = f"{op}_cpu has no second derivative; load {op}_reference, which has one"
    return define_op(schema, run, fake, no_gradient=reason)


def _bumping_versions(run: Function, written: list[int]) -> Function:
    def run_in_place(*args: Any) -> Any:
        result = run(*args)
        for index in written:
            if args[index] is not None:
                torch.autograd.graph.increment_version(args[index])
        return result

    return run_in_place


def _on_one_device(fake: Function) -> Function:
    """torch sends a mix of CPU and meta tensors here, which would return uninitialised memory."""

    def checked(*args: Any) -> Any:
        devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"tensors are on different devices: {', '.join(sorted(devices))}")
        return fake(*args)

    return checked


def _refusing(message: str) -> Function:
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(message)

    return backward


def _as_function(name: str, op: Function, save: Function | None, backward: Function) -> Function:
    """torch.func needs an autograd.Function; a registered formula is not enough for it."""
    members = {
        "generate_vmap_rule": True,
        "forward": staticmethod(lambda *args: op(*args)),
        "setup_context": staticmethod(save or (lambda ctx, inputs, output: None)),
        "backward": staticmethod(backward),
    }
    function: Any = type(name, (torch.autograd.Function,), members)
    apply: Function = function.apply
    return apply
