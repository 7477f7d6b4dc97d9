"""What replay must know of transformers."""

import functools
from collections.abc import Callable
from typing import Any

from kernel_loader._replay.replay import Adapter
from kernel_loader._replay.trust import IDLE_HOOKS, TESTED_PACKAGES
from kernel_loader.integrations.transformers.probing import is_tested, steps_aside

# They stay installed after one call for hidden states, and work only within such a call.
COLLECTING_HOOK = "install_output_capuring_hook.<locals>.output_capturing_hook"
IDLE_HOOKS.add(f"transformers.utils.output_capturing.{COLLECTING_HOOK}")
IDLE_HOOKS.add("kernel_loader._stored._tell_at_call")
if is_tested():
    TESTED_PACKAGES.update(("transformers", "huggingface_hub", "kernels", "safetensors"))


@functools.cache
def adapter() -> Adapter | None:
    with steps_aside("passes are not replayed"):
        from kernel_loader.integrations.transformers.passes import adapt

        return adapt
    return None


def replayed(replay: Any, model: Any, forward: Callable[..., Any], args: Any, keywords: Any) -> Any:
    if (adapt := adapter()) is None:
        return forward(model, *args, **keywords)
    return replay.call(model, forward, args, keywords, adapt)
