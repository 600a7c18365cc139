"""Denoise with a small Stable Diffusion UNet, and compare with eager. Its weights are random.

In a pipeline, the same line is `pipeline.unet = torch.compile(pipeline.unet, backend="stepwell")`.
"""

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
unet = UNet2DConditionModel(
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=64,
).to(device)
noise, text = torch.randn(1, 4, 32, 32, device=device), torch.randn(1, 77, 64, device=device)


@torch.no_grad()
def denoise(model, latents):
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(4, device)
    for step in scheduler.timesteps:
        latents = scheduler.step(model(latents, step, text).sample, step, latents).prev_sample
    return latents


compiled = torch.compile(unet, backend="stepwell", options={"fallback": "error"})
print(f"largest difference from eager: {(denoise(compiled, noise) - denoise(unet, noise)).abs().max():.1e}")
