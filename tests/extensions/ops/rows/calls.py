"""Calls of the norms, rotary, gated activations and softmax, for the tests of every backend."""

import pytest
import torch
from hypothesis import strategies as st

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import Draw
from tests.support.conformance import samples_of

# Each op's typical case, and one that is large enough for several threads.
CASES = {
    "layer_norm": ("float32_parameters", "many_rows"),
    "rms_norm": ("float32_parameters", "many_rows"),
    "add_rms_norm": ("float32_parameters", "many_rows"),
    "rotary_embedding": ("learned_tables", "many_tokens"),
    "silu_and_mul": ("halves_of_one_tensor", "many_rows"),
    "gelu_and_mul": ("tanh_halves_of_one_tensor", "many_rows"),
    "scaled_masked_softmax": ("additive", "reported_200"),
}
each_op = pytest.mark.parametrize("op", CASES)


def load(op, backend="cpu"):
    return KernelLoader(strict=True).load(f"{op}_{backend}")


def arguments_of(op, dtype="float32", large=False):
    case = next(case for case in samples_of(op).cases if case.name == CASES[op][large])
    return with_grad(case.arguments(dtype), case.grad)


def results(kernel, arguments):
    outputs = kernel(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
    seeds = [Draw(1, out.dtype)(*out.shape) for out in outputs]
    return *outputs, *torch.autograd.grad(outputs, leaves, seeds)


def random_arguments(op, data, draw):
    """Of any size, as views that start at an odd element and skip along a chosen dimension."""

    def view(*shape, make=draw):
        wide = data.draw(st.integers(0, len(shape) - 1))
        whole = make(*(2 * size + 1 if dim == wide else size for dim, size in enumerate(shape)))
        return whole[(slice(None),) * wide + (slice(1, None, 2),)]

    n = data.draw(st.integers(4, 150))
    shape = (*data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)), n)
    if op == "rotary_embedding":
        batch, length, heads = (*shape[:-1], 1, 1)[:3]
        table = (*data.draw(st.sampled_from([(), (1,), (batch,)])), length)
        half = data.draw(st.integers(1, n // 2))
        tables = {"cos": view(*table, half), "sin": view(*table, half)}
        return {
            "x": view(batch, length, heads, n),
            "interleaved": data.draw(st.booleans()),
        } | tables
    if op == "scaled_masked_softmax":
        mask_shape = [data.draw(st.sampled_from([1, size])) for size in shape[:-1]]
        mask = view(*mask_shape, n, make=data.draw(st.sampled_from([draw, draw.bools])))
        scale = data.draw(st.sampled_from([1.0, -0.5, 2.0]))
        return {"x": view(*shape), "mask": mask, "scale": scale, "causal": data.draw(st.booleans())}
    names = [name for name in arguments_of(op) if name != "approximate"]
    return {name: view(n) if name in ("weight", "bias") else view(*shape) for name in names}
