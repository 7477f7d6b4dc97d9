"""Layers with a short convolution, a delta rule or a scan, and their gated norms."""

import inspect

from kernel_loader._patching.libraries import Replacement
from kernel_loader.integrations.transformers.probing import steps_aside


def recurrent_replacement(stock: type) -> Replacement | None:
    function = inspect.unwrap(getattr(stock, "forward", None))  # type: ignore[arg-type]
    if not (stock.__module__.startswith("transformers.models.") and inspect.isfunction(function)):
        return None
    words = {*function.__code__.co_names}
    is_norm = {"silu", "variance_epsilon"} <= words and bool({"group_size", "n_groups"} & words)
    if (is_mixer := "causal_conv1d_forward" in words) or is_norm:
        with steps_aside("recurrent layers keep transformers' own code"):
            from kernel_loader.integrations.transformers.recurrent import switch

            return (switch.mixer_replacement if is_mixer else switch.norm_replacement)(stock)
    return None
