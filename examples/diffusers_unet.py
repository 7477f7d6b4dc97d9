"""Serve the attention of a diffusers model. Its weights are random, so nothing is downloaded."""

import torch
from diffusers import UNet2DConditionModel

from kernel_loader import KernelLoader
from kernel_loader.integrations.diffusers import disable, enable

torch.manual_seed(0)
unet = UNet2DConditionModel(
    block_out_channels=(32, 32, 64, 64), layers_per_block=1, cross_attention_dim=48
)
latents, timestep, prompt = torch.randn(1, 4, 32, 32), 500, torch.randn(1, 77, 48)

with torch.no_grad():
    enable(unet, KernelLoader(disable=["*_xla"]))  # or just enable(unet)
    ours = unet(latents, timestep, prompt).sample
    disable(unet)
    theirs = unet(latents, timestep, prompt).sample

torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
print(f"largest difference from the stock model: {(ours - theirs).abs().max():.1e}")
