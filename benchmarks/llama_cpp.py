"""A Llama of 1.2 B random weights in transformers on our kernels, beside llama.cpp.

Needs the `gguf` package, and a `llama-bench` that was built for this CPU. The two take turns, and
each one's best rate counts. Ours goes through `generate`, so it includes choosing the tokens.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from kernel_loader._dispatch.text import columns
from kernel_loader.integrations.transformers import patch, quantize

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
PROMPT, NEW_TOKENS = 256, 24
DISTINCT_ROWS = 256  # of each matrix; drawing all would take longer than timing them


def random_model(dtype: torch.dtype) -> Any:
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=dtype)
    model.tie_weights()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            rows = torch.randn(DISTINCT_ROWS, weight.shape[1]) * 0.02
            weight.data.unflatten(0, (-1, DISTINCT_ROWS)).copy_(rows)
    return model.eval()


def write_gguf(path: Path, model: Any, format: str) -> None:
    kind, writer = gguf.GGMLQuantizationType[format.upper()], gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(CONFIG.vocab_size)
    writer.add_context_length(CONFIG.max_position_embeddings)
    writer.add_embedding_length(CONFIG.hidden_size)
    writer.add_feed_forward_length(CONFIG.intermediate_size)
    writer.add_block_count(CONFIG.num_hidden_layers)
    writer.add_head_count(CONFIG.num_attention_heads)
    writer.add_head_count_kv(CONFIG.num_key_value_heads)
    writer.add_layer_norm_rms_eps(CONFIG.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG.num_hidden_layers)
    for ours, weight in model.named_parameters():
        name = names.get_name(ours, (".weight",))
        if weight.dim() == 1:
            writer.add_tensor(name, weight.detach().float().numpy())
        else:
            blocks = gguf.quantize(weight[:DISTINCT_ROWS].detach().float().numpy(), kind)
            writer.add_tensor(
                name, np.tile(blocks, (len(weight) // DISTINCT_ROWS, 1)), raw_dtype=kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_rates(program: str, path: Path) -> list[float]:
    settings = {"-m": path, "-t": torch.get_num_threads(), "-p": PROMPT, "-n": NEW_TOKENS, "-r": 1}
    words = [str(word) for pair in settings.items() for word in pair]
    done = subprocess.run([program, *words, "-o", "json"], capture_output=True, check=True)
    return [max(test["samples_ts"]) for test in json.loads(done.stdout)]


def seconds_to_generate(model: Any, prompt: int, new_tokens: int) -> float:
    ids, start = torch.randint(1000, (1, prompt)), time.perf_counter()
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
    )
    return time.perf_counter() - start


def our_rates(model: Any) -> list[float]:
    prompt, decoding = (
        seconds_to_generate(model, PROMPT, 1),
        seconds_to_generate(model, 1, NEW_TOKENS),
    )
    return [PROMPT / prompt, NEW_TOKENS / decoding]


def compare(format: str, program: str, turns: int) -> list[str]:
    model = random_model(torch.bfloat16 if format == "bf16" else torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"), model, format)
        model = patch(model) if format == "bf16" else quantize(model, format)
        seconds_to_generate(model, 2, 2)
        found = [(our_rates(model), their_rates(program, path)) for _ in range(turns)]
    ours, theirs = np.max(found, axis=0)
    pairs = zip(ours, theirs, strict=True)
    return [format, *(cell for a, b in pairs for cell in (f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}x"))]


def main() -> None:
    formats = ["bf16", "q8_0", "q4_0"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of llama-bench")
    parser.add_argument("--only", nargs="+", choices=formats, default=formats)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    rows = [compare(format, args.program, args.turns) for format in args.only]
    titles = ["tokens/s", "prompt", "llama.cpp", "speedup", "decoding", "llama.cpp", "speedup"]
    print(f"threads: {torch.get_num_threads()}", *columns([titles, *rows]), sep="\n")


if __name__ == "__main__":
    main()
