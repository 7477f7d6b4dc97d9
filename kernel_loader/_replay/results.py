"""The last line of a replay, which puts its tensors and constants back into their containers."""

from collections.abc import Iterator, Sequence
from typing import Any

from kernel_loader.extensions.core.generated import Constants
from kernel_loader.extensions.core.torch_private import children_of, tree_unflatten


def returning(leaves: Sequence[str], structure: Any, known: Constants) -> str:
    return f"return {_spelled(iter(leaves), structure, known)}"


def _spelled(leaves: Iterator[str], structure: Any, known: Constants) -> str:
    """torch takes several calls for each container, so Python's own are spelt out."""
    if structure.is_leaf():
        return next(leaves)
    if structure.type not in (tuple, list, dict):
        own = ", ".join(next(leaves) for _ in range(structure.num_leaves))
        return f"{known.name(tree_unflatten)}([{own}], {known.name(structure)})"
    items = [f"{_spelled(leaves, child, known)}, " for child in children_of(structure)]
    if structure.type is dict:
        keys = map(known.name, structure.context)
        return f"{{{''.join(f'{key}: {item}' for key, item in zip(keys, items, strict=True))}}}"
    return f"[{''.join(items)}]" if structure.type is list else f"({''.join(items)})"
