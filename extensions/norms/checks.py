"""The checks of a norm's arguments.

A backend gets `weight`, `bias` and `eps` by keyword, where they are not at their default.
Features: mixed_dtypes (a parameter's dtype is not x's), and those of `rowwise.checks`.
"""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.arguments import finite_number
from kernel_loader.extensions.rowwise.checks import check_input, check_other_dtype


def norm_options(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    default_eps: float,
    features: list[str],
) -> dict[str, Any]:
    length = check_input("x", x)[-1]
    options: dict[str, Any] = {}
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        if parameter.shape != (length,):
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}; it must be ({length},), "
                "the last dimension of x"
            )
        if parameter.dtype is not x.dtype:
            check_other_dtype(name, parameter, x, features)
        options[name] = parameter
    eps = finite_number("eps", eps)
    if eps != default_eps:
        if eps < 0:
            raise ValueError(f"eps is {eps}; it must not be negative")
        options["eps"] = eps
    return options
