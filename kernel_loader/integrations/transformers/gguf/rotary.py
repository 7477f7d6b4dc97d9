"""A GGUF file's rotary settings, as transformers spells them."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kernel_loader.integrations.transformers.gguf.settings import Settings

FREQUENCIES, LOG_MULTIPLIER = "rope_freqs.weight", "rope.scaling.yarn_log_multiplier"
_LONG_ROPE = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_parameters(own: Settings, context: int, rotated: int) -> dict[str, Any]:
    """`rotated` is the number of each head's dimensions that turn."""
    theta = own.number("rope.freq_base", 10000.0)
    own.require("rope.freq_base_swa", theta, 0)
    own.ignore("rope.scaling.finetuned")
    original = own.count("rope.scaling.original_context_length", context)
    if all(name in own.file.shapes for name in _LONG_ROPE.values()):
        return {"rope_theta": theta, **_long_rope(own, context, original, rotated)}
    return {"rope_theta": theta, **_scaling(own, original)}


def yarn_magnitude(factor: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _scaling(own: Settings, original: int) -> dict[str, Any]:
    kind = own.take("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling is {kind!r}; it must be none, linear or yarn")
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 1.0))
    yarn = {
        "original_max_position_embeddings": original,
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", 1.0),
        "attention_factor": own.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor)),
    }
    if (truncate := own.take("rope.scaling.yarn_truncate")) is not None:
        yarn["truncate"] = bool(truncate)
    if kind == "yarn":
        own.require("rope.scaling.yarn_ext_factor", 1, -1)  # a negative one asks for the default
        yarn["attention_factor"] *= own.number("rope.scaling.attn_factor", 1.0)
        if (factor, yarn["attention_factor"]) != (1, 1):
            return {"rope_type": kind, "factor": factor, **yarn}
    own.require("rope.scaling.yarn_ext_factor", 0, -1)
    own.require("rope.scaling.attn_factor", 1)
    is_scaled = kind == "linear" and factor != 1
    return {"rope_type": kind, "factor": factor} if is_scaled else {"rope_type": "default"}


def _long_rope(own: Settings, context: int, original: int, rotated: int) -> dict[str, Any]:
    """Divisors for each frequency: some for texts of the original length, others for longer."""
    own.require("rope.scaling.type", "longrope", "none", "linear")
    own.require("rope.scaling.factor", 1, 0)
    factors = {key: own.file.take(name) for key, name in _LONG_ROPE.items()}
    return {
        "rope_type": "longrope",
        "factor": max(context / original, 1.0),
        "original_max_position_embeddings": original,
        "attention_factor": own.number("rope.scaling.attn_factor", 1.0),
        **{key: _checked(factors[key], name, rotated).tolist() for key, name in _LONG_ROPE.items()},
    }


def _checked(factors: Tensor, name: str, rotated: int) -> Tensor:
    if factors.shape != (rotated // 2,) or not (factors > 0).all():
        raise ValueError(f"its {name} is not a positive factor for each frequency")
    return factors


def divide_frequencies(config: Any, factors: Tensor) -> None:
    """From Llama 3.1 on, a file holds a divisor for each rotary frequency, and not the formula."""
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    _checked(factors, FREQUENCIES, int(config.head_dim * share))
    if config.rope_parameters["rope_type"] != "default":
        raise ValueError("it scales its rotary frequencies in two ways at once")
    theta = config.rope_parameters["rope_theta"]
    wanted = theta ** (-torch.arange(len(factors)) / len(factors)) / factors
    trial = copy.deepcopy(config)
    trial.rope_parameters.update(rope_type="llama3", factor=factors.max().item(), **_LLAMA3)
    if torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](trial)[0], wanted, rtol=1e-5, atol=0):
        config.rope_parameters = trial.rope_parameters
    else:  # LongRoPE takes any divisors
        config.rope_parameters.update(
            rope_type="longrope",
            short_factor=factors.tolist(),
            long_factor=factors.tolist(),
            factor=1.0,
            original_max_position_embeddings=config.max_position_embeddings,
        )
