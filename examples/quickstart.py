"""Load attention, see who serves it, and compare it with torch's for error and speed."""

import timeit

import torch
from torch import Tensor

from kernel_loader import KernelLoader


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return out.transpose(1, 2)


def main() -> None:
    attention = KernelLoader().load("flash_attention")
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 1024, 12, 64)  # q, k and v, each (B, S, H, D)
    print(attention.explain(*inputs, causal=True), end="\n\n")

    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = inputs.to(dtype)
        exact = sdpa(q.double(), k.double(), v.double())
        calls = {
            attention.select(q, k, v, causal=True): lambda x=(q, k, v): attention(*x, causal=True),
            "torch's SDPA": lambda x=(q, k, v): sdpa(*x),
        }
        for name, call in calls.items():
            error = (call() - exact).abs().max()
            seconds = min(timeit.repeat(call, number=1, repeat=10))
            print(f"{dtype!s:15} {name:22} {seconds * 1e3:7.1f} ms   largest error {error:.1e}")


if __name__ == "__main__":
    main()
