"""The option `softcap`, which bounds scores or logits with a tanh."""

from typing import Annotated, Any

from kernel_loader.extensions.core.arguments import finite_number


def _softcap(name: str, value: Any) -> float | None:
    softcap = finite_number(name, value)
    if softcap == 0:
        return None
    if not 1e-30 <= softcap <= 1e30:  # beyond these, score / softcap leaves float32's range
        raise ValueError(
            f"softcap is {softcap}; it must be positive, from 1e-30 to 1e30, or 0 for none"
        )
    return softcap


Softcap = Annotated[float, _softcap]
