"""A GGUF file's rotary settings, as transformers spells them."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kernel_loader.integrations.transformers.gguf.settings import Settings

_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_parameters(own: Settings, context: int) -> dict[str, Any]:
    theta = own.number("rope.freq_base", 10000.0)
    own.require("rope.freq_base_swa", theta, 0)
    own.ignore("rope.scaling.finetuned")
    return {"rope_theta": theta, **_scaling(own, context)}


def _scaling(own: Settings, context: int) -> dict[str, Any]:
    kind = own.take("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling is {kind!r}; it must be none, linear or yarn")
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 1.0))
    default_magnitude = 1 + 0.1 * math.log(max(factor, 1))
    yarn = {
        "original_max_position_embeddings": own.number(
            "rope.scaling.original_context_length", context
        ),
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", 1.0),
        "attention_factor": own.number("rope.scaling.yarn_attn_factor", default_magnitude),
    }
    if kind == "yarn":
        own.require("rope.scaling.yarn_ext_factor", 1, -1)  # a negative one asks for the default
        yarn["attention_factor"] *= own.number("rope.scaling.attn_factor", 1.0)
        if (factor, yarn["attention_factor"]) != (1, 1):
            return {"rope_type": kind, "factor": factor, **yarn}
    own.require("rope.scaling.yarn_ext_factor", 0, -1)
    own.require("rope.scaling.attn_factor", 1)
    is_scaled = kind == "linear" and factor != 1
    return {"rope_type": kind, "factor": factor} if is_scaled else {"rope_type": "default"}


def divide_frequencies(config: Any, factors: Tensor) -> None:
    """From Llama 3.1 on, a file holds a divisor for each rotary frequency, and not the formula."""
    if factors.shape != (config.head_dim // 2,) or not (factors > 0).all():
        raise ValueError("its rope_freqs.weight is not a positive factor for each frequency")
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
