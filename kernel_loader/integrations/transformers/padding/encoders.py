"""Which encoders give the same values without their padding, and what could tell the difference."""

from typing import Any

from torch.nn import Module, Parameter

from kernel_loader._patching.products import has_own_hooks
from kernel_loader._patching.products import stock_class as stock_layer_class
from kernel_loader.extensions.core.torch_private import has_global_hooks
from kernel_loader.integrations.transformers.configs import ATTENTION, NAME
from kernel_loader.integrations.transformers.model_class import stock_class
from kernel_loader.integrations.transformers.replaying import COLLECTING_HOOK
from kernel_loader.nn._blocks import BlockLayer

# Each adds positions in its embeddings. After them only attention joins tokens, and its heads
# for whole sequences read the first token alone.
_FAMILIES = {
    "Albert": "albert.modeling_albert",
    "Bert": "bert.modeling_bert",
    "Camembert": "camembert.modeling_camembert",
    "Data2VecText": "data2vec.modeling_data2vec_text",
    "DistilBert": "distilbert.modeling_distilbert",
    "Electra": "electra.modeling_electra",
    "Ernie": "ernie.modeling_ernie",
    "Roberta": "roberta.modeling_roberta",
    "RobertaPreLayerNorm": "roberta_prelayernorm.modeling_roberta_prelayernorm",
    "XLMRoberta": "xlm_roberta.modeling_xlm_roberta",
    "XLMRobertaXL": "xlm_roberta_xl.modeling_xlm_roberta_xl",
}
_PLAIN_LAYERS = (
    "Dropout GELU Identity LayerNorm Linear ModuleDict ModuleList ParameterDict ReLU SiLU Tanh"
)
_TOKENWISE = {
    *(("torch", name) for name in _PLAIN_LAYERS.split()),
    *(("kernel_loader", name) for name in ("LayerNorm", "Linear")),
    ("peft", "ModulesToSaveWrapper"),
}
_TOKENWISE_FILES = ("transformers.activations", "peft.tuners.lora.layer")


def is_bare_encoder(model: Module) -> bool:
    return _suffix(model) == "Model"


def is_classifier(model: Module) -> bool:
    return _suffix(model) in ("ForSequenceClassification", "ForMultipleChoice")


def stack_name(encoder: Module) -> str:
    """The attribute that holds all the layers after the embeddings."""
    return "encoder" if "encoder" in encoder._modules else "transformer"


def obstacle(model: Any) -> str | None:
    """Why a bare encoder or a classifier, as it stands, has to compute its padding."""
    encoder = model.base_model
    if not is_bare_encoder(encoder):
        return "its encoder was replaced"
    config, family = encoder.config, stock_class(encoder).__module__
    if getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
        return "it is a decoder"
    if config.output_hidden_states or config.output_attentions:
        return "its config asks for every layer's output"
    if has_global_hooks():
        return "there is a global hook"
    for name, layer in model.named_modules(memo={encoder.embeddings}):  # those stay padded
        if reason := _layer_obstacle(layer, family):
            return f"{name} {reason}"
    return None


def _suffix(model: Module) -> str | None:
    kind = stock_class(model)
    for prefix, file in _FAMILIES.items():
        if kind.__module__ == f"transformers.models.{file}":
            return str(kind.__name__.removeprefix(prefix))
    return None


def _layer_obstacle(layer: Module, family: str) -> str | None:
    state = vars(layer)
    if has_own_hooks(layer) and not _only_collects(layer):
        return "has a hook, or a forward of its own"
    if not _is_tokenwise(layer, family):
        return "is not a layer that we know"
    if "config" in state and getattr(state["config"], ATTENTION, None) != NAME:
        return "is not on our attention"
    if state.get("chunk_size_feed_forward") or state.get("summary_type", "first") != "first":
        return "goes by the padded length"
    return None


def _only_collects(layer: Module) -> bool:
    """transformers' hooks stay after one call for hidden states, and are idle in any other."""
    if "forward" in vars(layer) or layer._forward_pre_hooks or layer._compiled_call_impl:
        return False
    names = {getattr(hook, "__qualname__", None) for hook in layer._forward_hooks.values()}
    return names <= {COLLECTING_HOOK}


def _is_tokenwise(layer: Module, family: str) -> bool:
    if isinstance(layer, BlockLayer):
        return True
    # Another library's quantized weight may round its input by one scale for the whole batch.
    if any(w is not None and type(w) is not Parameter for w in layer._parameters.values()):
        return False
    kind = stock_layer_class(stock_class(layer))
    file = kind.forward.__module__  # another one, if the class was given a new method
    if file == family or file in _TOKENWISE_FILES:
        return bool(kind.__module__ == file)
    package = kind.__module__.partition(".")[0]
    is_own = file.partition(".")[0] == package and ".ao." not in file
    return is_own and (package, kind.__name__) in _TOKENWISE
