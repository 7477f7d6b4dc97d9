"""Whose weights a class's code reads itself.

Such code would run on a quantized layer too, but unpack the whole weight each time. So a miss
here costs time, and never changes a result.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch.nn import MultiheadAttention, TransformerEncoder, TransformerEncoderLayer

from kernel_loader.nn._attention import PROJECTIONS

_FACTS = {"dtype", "device", "shape"}  # of a weight, which cost nothing to read
_WEIGHTS = {"weight", *(f"{name}_weight" for name in PROJECTIONS)}
# `patch` replaces the first. The others read weights only for a path that blocks switch off.
_HARMLESS = [k.forward for k in (MultiheadAttention, TransformerEncoder, TransformerEncoderLayer)]
# Mamba 2 gives it the weight of its output, only in training. `patch` keeps blocks from it.
_FUSED_MIXER = "mamba2_split_conv1d_scan_combined"


@functools.cache
def weights_read(kind: type) -> frozenset[str]:
    """Each `name` for which `forward`, or a method that it reaches, uses `name.weight`'s values."""
    found, seen, pending = set[str](), {"forward"}, ["forward"]
    while pending:
        method = inspect.getattr_static(kind, pending.pop(), None)
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        for words in _words(code) if code else ():
            pending += set(words) - seen
            seen.update(words)
            if method not in _HARMLESS:
                found |= {words[at - 1] for at in range(1, len(words)) if _reads_values(words, at)}
    if _FUSED_MIXER in seen:
        found.discard("out_proj")
    return frozenset(found)


def _reads_values(words: list[str], at: int) -> bool:
    then = words[at + 1 : at + 3]
    only_tests_class = then == ["torch", "Tensor"]  # as the second argument of `isinstance`
    return words[at] in _WEIGHTS and _FACTS.isdisjoint(then[:1]) and not only_tests_class


def _words(code: CodeType) -> Iterator[list[str]]:
    """For the code and each function in it, the name that each instruction loads, or ""."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # From Python 3.13, one instruction may load two variables.
    loaded = [s.argval[-1] if s.opname.count("FAST") == 2 else s.argval for s in steps]
    yield [name if isinstance(name, str) else "" for name in loaded]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
