"""Quantizing, saving and loading the models of transformers."""

import contextlib

from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader._patching.libraries import outermost
from kernel_loader._patching.quantizing.checkpoints import check_no_other_quantizer
from kernel_loader._patching.quantizing.rules import QuantizingRules
from kernel_loader.integrations.transformers import parts
from kernel_loader.integrations.transformers.probing import steps_aside
from kernel_loader.integrations.transformers.quantized.saving import wrap_save_pretrained
from kernel_loader.nn._stacks import Stack

_NO_QUANTIZER = "transformers will not load, dequantize or recognise quantized models"


def install() -> None:
    wrap_save_pretrained()
    with steps_aside(_NO_QUANTIZER):
        from kernel_loader.integrations.transformers.quantized import quantizer  # noqa: F401
    with contextlib.suppress(ImportError):  # transformers then refuses such a checkpoint itself
        from kernel_loader.integrations.transformers.experts import mxfp4

        mxfp4.admit_checkpoints()


class _Rules(QuantizingRules):
    plain_linears = (
        "transformers.pytorch_utils.Conv1D",
        "transformers.models.falcon.modeling_falcon.FalconLinear",
    )

    def keeps_floats_in(self, parent: Module) -> str | None:
        return parts.why_experts_stay_floats(parent)

    def stacks_of(self, layer: Module) -> dict[str, Stack]:
        return parts.stacks_of(layer)

    def check(self, model: Module) -> None:
        check_no_other_quantizer(outermost(model, PreTrainedModel))

    def mark(self, model: Module) -> None:
        with steps_aside(_NO_QUANTIZER):
            from kernel_loader.integrations.transformers.quantized.quantizer import mark_quantized

            for part in outermost(model, PreTrainedModel):
                mark_quantized(part)


RULES = _Rules()
