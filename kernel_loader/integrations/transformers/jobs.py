"""Opening a model by its name alone, with typical jobs to time it on."""

import functools
import pydoc_data.topics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

_PROMPT, _SHORT, _NEW_TOKENS, _BATCH = 128, 16, 32, 8
_SAFE: dict[str, Any] = {"trust_remote_code": False}


class Jobs(NamedTuple):
    timed: dict[str, Callable[[Any], Any]]  # by title; each takes the model
    compared: Callable[[Any], Tensor]
    predicts_tokens: bool  # the compared output is logits


def stock_model(name: str, dtype: str) -> Any:
    """Raises `ValueError`, with one line. It never runs a repository's code."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    source, options = _source(name)
    try:
        config = transformers.AutoConfig.from_pretrained(source, **options)
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} {_why_not(name, error)}") from error
    default = transformers.AutoModelForCausalLM if is_gguf(name) else transformers.AutoModel
    kind = getattr(transformers, (config.architectures or [""])[0], default)
    try:
        return kind.from_pretrained(source, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be loaded: {_first_line(error)}") from error


def is_gguf(name: str) -> bool:
    return Path(name).is_file() and name.lower().endswith(".gguf")


def jobs_for(model: Any, name: str) -> Jobs:
    given = _input(model, name)
    key = model.main_input_name
    start = given[:, :_SHORT] if key == "input_ids" else given
    if not model.can_generate():
        batches = start, torch.cat([given] * _BATCH)
        timed = {_title(each, key): functools.partial(_output, key, each) for each in batches}
        return Jobs({**timed}, functools.partial(_output, key, given), False)
    count = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    plain = {"do_sample": False, "num_beams": 1}
    inputs = {key: given}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(model, name)
    generating = {
        f"reading {_title(given, key)}": lambda m: m.generate(given, max_new_tokens=1, **plain),
        f"writing {_NEW_TOKENS} tokens": lambda m: m.generate(start, **count, **plain),
    }
    return Jobs(generating, lambda m: m(**inputs).logits, True)


def _output(key: str, given: Tensor, model: Any) -> Any:
    return model(**{key: given})[0]


def _input(model: Any, name: str) -> Tensor:
    """A batch of one."""
    config, key = model.config, model.main_input_name
    if not model.can_generate() and (config.is_encoder_decoder or hasattr(config, "text_config")):
        key = None  # it takes two kinds of input
    if key == "input_ids":
        return _tokens(model, name)
    side = getattr(config, "image_size", 224)
    if key == "pixel_values" and isinstance(side, int) and not hasattr(config, "num_frames"):
        shape = [getattr(config, "num_channels", 3), side, side]
    elif key == "input_features" and config.model_type == "whisper":
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif key == "input_values":
        shape = [5 * 16000]
    else:
        raise ValueError(
            f"{name} is a {type(model).__name__}, a task that try has no input for; "
            "time kernel_loader.patch(model) on your own"
        )
    noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    return noise.to(model.device, model.dtype)


def _tokens(model: Any, name: str) -> Tensor:
    """Of English that every Python has, since models are unsure of noise. Else they are drawn."""
    config, (source, options) = model.config.get_text_config(decoder=True), _source(name)
    limits = ("max_position_embeddings", "max_target_positions")
    length = min(_PROMPT, *((getattr(config, each, None) or 1 << 30) // 2 for each in limits))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        text = " ".join(pydoc_data.topics.topics["execmodel"].split())
        ids = torch.tensor([tokenizer(text, truncation=True, max_length=length)["input_ids"]])
    except (OSError, ValueError, TypeError, ImportError):
        ids = torch.empty(1, 0)
    if ids.shape[1] < length or ids.max() >= config.vocab_size:
        draw = torch.Generator().manual_seed(0)
        ids = torch.randint(config.vocab_size, (1, length), generator=draw)
    return ids.to(model.device)


def _title(batch: Tensor, key: str) -> str:
    if key == "input_ids":
        return f"{len(batch)} x " * (len(batch) > 1) + f"{batch.shape[1]} tokens"
    return f"{len(batch)} {'image' if key == 'pixel_values' else 'sound'}{'s' * (len(batch) > 1)}"


def _source(name: str) -> tuple[str, dict[str, Any]]:
    if is_gguf(name):
        return str(Path(name).parent), {**_SAFE, "gguf_file": Path(name).name}
    return name, _SAFE


def _why_not(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "needs its own code, which try never runs"
    if isinstance(error, OSError) and not Path(name).exists():
        return "is no folder or GGUF file, and no model that could be fetched from Hugging Face"
    return f"cannot be loaded: {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0]
