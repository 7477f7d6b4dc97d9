"""A decoding step of a DeepSeek-V3 with random weights, after a short and a long prompt."""

import argparse
import copy
import itertools
import time
from typing import Any

import torch
import transformers

from kernel_loader import describe, patch, quantize

LENGTHS, STEPS = (64, 2000), 24


def model_of(layers: int, heads: int) -> Any:
    """Its attention has the sizes of DeepSeek-V2-Lite's."""
    config = transformers.DeepseekV3Config(
        vocab_size=8192,
        hidden_size=2048,
        intermediate_size=4096,
        moe_intermediate_size=1024,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        first_k_dense_replace=1,
        n_routed_experts=8,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def step_seconds(model: Any, length: int) -> float:
    """The best of the steps of one `generate`. The cache starts with random latents."""
    config, times = model.config, list[float]()
    options = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True}
    ids = torch.ones(1, length, dtype=torch.int64)
    cache = model.generate(ids[:, :1], max_new_tokens=1, **options).past_key_values
    for layer in range(config.num_hidden_layers):
        widths = config.kv_lora_rank, config.qk_rope_head_dim
        cache.update(*(torch.randn(1, 1, length - 2, width) for width in widths), layer)

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    options |= {"past_key_values": cache, "logits_processor": [note]}
    model.generate(ids, min_new_tokens=STEPS, max_new_tokens=STEPS, **options)
    return min(b - a for a, b in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["stock", "patch", "q8_0"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--heads", type=int, default=16)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    stock = model_of(args.layers, args.heads)
    for variant in args.variants:
        model = stock if variant == "stock" else patch(copy.deepcopy(stock))
        model = model if variant in ("stock", "patch") else quantize(model, variant)
        short, long = (step_seconds(model, length) * 1e3 for length in LENGTHS)
        is_replayed = "replayed, for" in str(describe(model))
        print(
            f"{variant}: {short:.1f} ms at {LENGTHS[0]} tokens, {long:.1f} ms at {LENGTHS[1]}, "
            f"{long / short:.2f} times as long{', replayed' * is_replayed}"
        )


if __name__ == "__main__":
    main()
