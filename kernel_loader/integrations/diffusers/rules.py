"""What `patch` does for diffusers, beyond the general rules."""

from torch.nn import Module

from kernel_loader._patching.libraries import Rules


class _Rules(Rules):
    def keeps_class(self, layer: Module) -> bool:
        return any(base.__name__ == "ModelMixin" for base in type(layer).__mro__)

    def calls_sdpa(self, layer: Module) -> bool:
        return has_processor(layer)


def has_processor(layer: Module) -> bool:
    """Its attention is then up to an object that may be replaced at any time."""
    return hasattr(layer, "processor") and hasattr(layer, "set_processor")


RULES = _Rules()
