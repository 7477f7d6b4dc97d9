"""Replace torch's scaled_dot_product_attention: in one call, or in a whole model."""

import torch
import torch.nn.functional as F

import kernel_loader

torch.manual_seed(0)
q, k, v = torch.randn(3, 2, 8, 512, 64)  # each is (batch, heads, length, head size)
ours = kernel_loader.scaled_dot_product_attention(q, k, v, is_causal=True)
torch.testing.assert_close(ours, F.scaled_dot_product_attention(q, k, v, is_causal=True))
print("scaled_dot_product_attention matches torch's:", tuple(ours.shape))

layer = torch.nn.TransformerEncoderLayer(256, 4, dropout=0.0, batch_first=True)
tokens = torch.randn(2, 128, 256)
with kernel_loader.override_sdpa():
    ours = layer(tokens)
    ours.square().mean().backward()
torch.testing.assert_close(ours, layer(tokens))
print("a layer inside override_sdpa() matches the same layer outside:", tuple(ours.shape))
