"""What `patch` and `describe` do for transformers, beyond the general rules."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader import _stored
from kernel_loader._patching.libraries import Forward, Replacement, Rules
from kernel_loader.integrations.transformers import parts
from kernel_loader.integrations.transformers.experts.llama4 import llama4_replacement
from kernel_loader.integrations.transformers.experts.routers import router_replacement
from kernel_loader.integrations.transformers.generate import switch as generate
from kernel_loader.integrations.transformers.layers.attention import attention_forward
from kernel_loader.integrations.transformers.layers.code import bare_forward, repeats_angles
from kernel_loader.integrations.transformers.layers.conv1d import conv1d_replacement
from kernel_loader.integrations.transformers.layers.rotary import tables_forward
from kernel_loader.integrations.transformers.model_class import unwrap_class_if_idle, wrap_class
from kernel_loader.integrations.transformers.padding import switch as padding
from kernel_loader.integrations.transformers.probing import steps_aside
from kernel_loader.integrations.transformers.recurrent import recurrent_replacement

_NO_LOSS = "the next-token loss stays transformers' own"


class _Rules(Rules):
    def patch(self, model: Module, fused_loss: bool) -> None:
        parts.register()
        with steps_aside(_NO_LOSS):
            from kernel_loader.integrations.transformers.layers.loss import switch_loss

            switch_loss(model)
        parts.switch_attention(model)
        padding.switch_classifiers(model)
        parts.switch_experts(model)
        generate.switch_sampling(model)
        if fused_loss:
            parts.fuse_loss(model)
        for module in model.modules():
            unwrap_class_if_idle(module)

    def unpatch(self, model: Module) -> None:
        parts.unfuse_loss(model)
        for module in filter(_has_our_loss, model.modules()):
            del vars(module)["_loss_function"]
        generate.restore_sampling(model)
        padding.restore_padding(model)
        parts.restore_experts(model)
        parts.restore_attention(model)

    def before_unpickling(self) -> None:
        parts.register()
        generate.install_sampling()

    def keeps_class(self, layer: Module) -> bool:
        return isinstance(layer, PreTrainedModel)

    def reaches_replay(self, model: Module) -> bool:
        return isinstance(model, PreTrainedModel) and wrap_class(model)

    def replacement(self, stock: type[Module]) -> Replacement | None:
        if repeats_angles(stock):
            return Replacement(tables_forward(stock), "its own code, for rotary_embedding", True)
        if attention := attention_forward(stock):
            return Replacement(*attention, True)
        others = (conv1d_replacement, router_replacement, llama4_replacement, recurrent_replacement)
        return next(filter(None, (find(stock) for find in others)), None)

    def unwrapped(self, stock: type[Module]) -> tuple[Forward, frozenset[str]] | None:
        function, renamed = bare_forward(stock)
        return function and (function, renamed)

    def constant_tables(self) -> Iterable[Any]:
        with steps_aside("layers that look up their activation are not patched"):
            from transformers.activations import ACT2FN

            return [ACT2FN]
        return ()

    def status(self, layer: Module) -> str | None:
        if isinstance(layer, PreTrainedModel):
            return None
        return parts.experts_status(layer) or parts.attention_status(layer)

    def other_rows(self, model: Module) -> Iterator[tuple[str, str]]:
        is_ours = any(map(_has_our_loss, model.modules()))
        if status := parts.loss_status(model) or "cross_entropy" * is_ours:
            yield "the loss", status
        yield from padding.classifier_rows(model)
        yield from generate.sampling_rows(model)


def _has_our_loss(module: Module) -> bool:
    function = vars(module).get("_loss_function")
    return getattr(function, "__module__", None) == _stored.__name__


RULES = _Rules()
