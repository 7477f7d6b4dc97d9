"""The signature and checks of `linear_cross_entropy`."""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors, dtype_name
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.cross_entropy.contract import check_target, loss_options
from kernel_loader.extensions.linear.contract import checked_projection

_NAMES = ("hidden", "weight", "target", "bias?")
_CHUNK_LOGITS = 1 << 25


def bind(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Bound:
    device, index, features = check_tensors(_NAMES, hidden, weight, target, bias)
    hidden, weight, bias = checked_projection("hidden", device, hidden, weight, bias)
    if weight.shape[0] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it needs at least one class")
    check_target(target, "hidden", hidden)
    options = loss_options(ignore_index, label_smoothing, reduction)
    if "label_smoothing" in options:
        features.append("label_smoothing")
    if bias is not None:
        options["bias"] = bias
    call = Call(device, index, dtype_name(hidden), tuple(features), tuple(options))
    return call, (hidden, weight, target), options


def chunk_tokens(classes: int) -> int:
    """The most tokens whose logits exist at once. With under 128, the products get slow."""
    return max(128, _CHUNK_LOGITS // classes // 128 * 128)


CONTRACT = Contract("linear_cross_entropy", bind)
