"""Extensions that make an op of their own, but were likely meant for a declared one."""

import difflib
import itertools
from collections.abc import Iterator

from kernel_loader._dispatch.registry import REGISTRY

_LEAST_LIKENESS = 0.8


def misspelt_names() -> Iterator[str]:
    """A message for each."""
    declared = REGISTRY.declarations()
    for extension in REGISTRY.outside():
        if (own := REGISTRY.op_of(extension)) in declared:
            continue
        starts = itertools.accumulate(extension.name.split("_"), "{}_{}".format)
        for spelled in [own] if own else reversed([*starts]):
            # An op that is named outright is doubted only for a slip of one letter's length.
            ops = [op for op in declared if not own or abs(len(op) - len(own)) <= 1]
            if meant := difflib.get_close_matches(spelled.lower(), ops, 1, _LEAST_LIKENESS):
                yield (
                    f"extension {extension.name} is no backend of {meant[0]}, but makes an op of "
                    f"its own; if {spelled!r} is a misspelling, correct it"
                )
                break
