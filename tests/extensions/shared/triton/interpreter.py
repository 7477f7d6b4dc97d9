"""Mends to Triton's interpreter, which holds bfloat16 as integers and truncates to it."""

import numpy as np
import torch


def mend_bfloat16(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.tensor(widened(source).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, widened(a), widened(b), *rest)

    def rounding_arithmetic(self, a, b, operation):
        result = arithmetic(self, widened(a), widened(b), operation)
        is_narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return rounding_cast(self, result, tl.bfloat16) if is_narrow else result

    def constant(self, value):
        return rounding_cast(self, self.get_fp32(value), tl.bfloat16)

    arithmetic = InterpreterBuilder.binary_op
    monkeypatch.setattr(InterpreterBuilder, "binary_op", rounding_arithmetic)
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", constant, raising=False)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)


def sum_float32_in_order(monkeypatch):
    """A GPU's float32 product is one chain of multiply-adds, so `(b' a')'` has the bits of `a b`.

    The backward pass relies on that. NumPy's order depends on the CPU and on the layouts.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def ordered_dot(self, a, b, onto, *rest):
        if a.dtype.scalar != tl.float32:
            return dot(self, a, b, onto, *rest)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), onto.data
        for k in range(left.shape[-1]):
            total = (left[..., :, k, None] * right[..., None, k, :] + total).astype(np.float32)
        return TensorHandle(total, tl.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", ordered_dot)


def keep_assertions(monkeypatch):
    """The interpreter drops `tl.device_assert`. With this, a failed one raises."""
    from triton.language.semantic import TritonSemantic

    def device_assert(self, condition, message, mask=None):
        holds = condition.handle.data.astype(bool)
        if mask is not None:
            holds = holds | ~mask.handle.data.astype(bool)
        assert holds.all(), message

    monkeypatch.setattr(TritonSemantic, "device_assert", device_assert)


def call_helpers_directly(monkeypatch):
    """Each call of a helper patches the language again, which takes most of a test's time."""
    from triton.runtime.interpreter import InterpretedFunction

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return patching_call(self, *args, **kwargs)

    patching_call, patched = InterpretedFunction.__call__, set()
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
