"""Capture the attention inputs of two real models, and run them on our kernel and on torch's.

Downloads all-MiniLM-L6-v2 and SmolLM2-135M-Instruct. Errors are the largest of any layer, against
float64. Times are for all the layers of a model, the best of several turns.
"""

import argparse
import inspect
import json
import textwrap
import time

import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kernel_loader import KernelLoader


def prose():
    """Real English that every Python has: paragraphs of the standard library's documentation."""
    documented = (argparse, json, textwrap, inspect, time)
    texts = (inspect.getdoc(x) or "" for module in documented for x in vars(module).values())
    paragraphs = (" ".join(part.split()) for text in texts for part in text.split("\n\n"))
    return list(dict.fromkeys(p for p in paragraphs if len(p) > 60 and p.endswith(".")))


def capture(name, texts, max_length):
    """Each layer's q, k and v, as `(B, H, S, D)`, with its mask, causality and scale."""
    calls = []

    def record(module, q, k, v, mask, **options):
        calls.append((q, k, v, mask, module.is_causal and mask is None, options["scaling"]))
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("record", record)
    transformers.AttentionMaskInterface.register("record", sdpa_mask)
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="record", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model(
        **tokenizer(
            texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
    )
    return calls


def with_torch(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def with_kernel(attention):
    def attend(q, k, v, mask, causal, scale):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, attn_mask=mask, causal=causal, scale=scale)

    return attend


def as_dtype(call, dtype):
    return (*(x.to(dtype) for x in call[:3]), *call[3:])


def compare(calls, attention, turns):
    rivals = {"ours": with_kernel(attention), "torch": with_torch}
    errors, seconds = dict.fromkeys(rivals, 0.0), dict.fromkeys(rivals, float("inf"))
    for call in calls:
        exact = with_torch(*as_dtype(call, torch.float64))
        for name, attend in rivals.items():
            error = (attend(*call) - exact).abs().nan_to_num(float("inf")).max().item()
            errors[name] = max(errors[name], error)
    for _ in range(turns):
        for name, attend in rivals.items():
            start = time.perf_counter()
            for call in calls:
                attend(*call)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    served = {with_kernel(attention.select)(*call) for call in calls}
    print(
        f"  {str(calls[0][0].dtype).removeprefix('torch.'):9} {', '.join(served)}: "
        f"error {errors['ours']:.1e} (SDPA {errors['torch']:.1e}), "
        f"{seconds['ours'] * 1e3:.1f} ms (SDPA {seconds['torch'] * 1e3:.1f} ms), "
        f"speed-up {seconds['torch'] / seconds['ours']:.2f}"
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="the length of the long prompt")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    attention, paragraphs = KernelLoader().load("flash_attention"), prose()
    for name, texts, max_length in (
        ("sentence-transformers/all-MiniLM-L6-v2", paragraphs[:32], 256),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["\n\n".join(paragraphs)], arguments.tokens),
    ):
        calls = capture(name, texts, max_length)
        q, k, _, mask = calls[0][:4]
        kind = "causal" if mask is None else f"{1 - mask.float().mean():.0%} padding"
        print(f"{name}: {len(calls)} layers, q {tuple(q.shape)}, k {tuple(k.shape)}, {kind}")
        for dtype in (torch.float32, torch.bfloat16):
            compare([as_dtype(call, dtype) for call in calls], attention, arguments.turns)


if __name__ == "__main__":
    main()
