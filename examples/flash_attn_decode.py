"""Code written for flash-attn 2, with only its import changed: prefill, then decode a token."""

import torch

from kernel_loader.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache

torch.manual_seed(0)
q = torch.randn(2, 101, 8, 64, dtype=torch.bfloat16)  # (batch, length, heads, head size)
k, v = torch.randn(2, 2, 101, 2, 64, dtype=torch.bfloat16)
whole = flash_attn_func(q, k, v, causal=True)

k_cache, v_cache = torch.empty(2, 2, 256, 2, 64, dtype=torch.bfloat16)
for start, end in ((0, 100), (100, 101)):
    new_q, new_k, new_v = (x[:, start:end] for x in (q, k, v))
    out = flash_attn_with_kvcache(
        new_q, k_cache, v_cache, new_k, new_v, cache_seqlens=start, causal=True
    )
    torch.testing.assert_close(out, whole[:, start:end], atol=1e-2, rtol=1e-2)
    print(f"tokens {start} to {end - 1} from the cache match the whole sequence")
