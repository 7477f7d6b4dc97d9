"""Quantizing the models of sentence-transformers. transformers saves and loads their encoders."""

from torch.nn import Module

from kernel_loader._patching.quantizing.rules import QuantizingRules


class _Rules(QuantizingRules):
    def keeps_floats_in(self, parent: Module) -> str | None:
        """Such as `Dense`, whose `load` builds float layers and offers no hook."""
        if any(
            kind.__module__.startswith("sentence_transformers.") for kind in type(parent).__mro__
        ):
            return "sentence-transformers loads it only in floats"
        return None


RULES = _Rules()
