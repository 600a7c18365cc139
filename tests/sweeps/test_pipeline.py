import itertools

import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
from diffusers.models.autoencoders.vae import Decoder
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from support import tiny_models
from support.backends import DEVICES, compiled, on_each_device
from support.models import assert_as_accurate_as_eager

STRICT = {"backend": "stepwell", "options": {"fallback": "error"}}


def small_pipeline():
    unet = tiny_models.unet()[0]
    vae = AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        vae.eval(), None, None, unet, scheduler, None, None, requires_safety_checker=False
    )


def paint(pipeline):
    generator = torch.Generator().manual_seed(0)
    prompt, negative = torch.randn(2, 1, 77, 24, generator=generator)
    settings = {
        "height": 24,
        "width": 40,
        "num_inference_steps": 3,
        "output_type": "pt",
        "generator": generator,
    }
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return pipeline(prompt_embeds=prompt, negative_prompt_embeds=negative, **settings).images


@pytest.mark.parametrize("placement", [*DEVICES, "offloaded"] if "cuda" in DEVICES else DEVICES)
def test_a_pipeline_paints_eagers_image_as_its_weights_change(placement):
    ours, eager = small_pipeline(), small_pipeline()
    for pipeline in (ours, eager):
        pipeline.enable_model_cpu_offload() if placement == "offloaded" else pipeline.to(placement)
    ours.unet.compile(**STRICT)
    ours.vae.decoder.compile(**STRICT)
    images = []
    for _ in range(2):
        images.append(paint(ours))
        torch.testing.assert_close(images[-1], paint(eager), rtol=0, atol=1e-3)
        for pipeline in (ours, eager):  # as fusing a LoRA does
            projection = pipeline.unet.mid_block.attentions[0].proj_out
            projection.weight.data = projection.weight.data * 8
    assert (images[0] - images[1]).abs().max() > 1e-2


def lora_weights(seed):
    """As a LoRA file holds them."""
    unet = tiny_models.unet()[0]
    torch.manual_seed(seed)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "conv1"]
    unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False))
    return {f"unet.{name}": weight for name, weight in get_peft_model_state_dict(unet).items()}


@on_each_device
def test_lora_weights_are_swapped_between_calls(device):
    ours, eager = small_pipeline().to(device), small_pipeline().to(device)
    ours.unet.compile(**STRICT)
    images = []

    def after(change):
        change(ours), change(eager)
        images.append(paint(ours))
        torch.testing.assert_close(images[-1], paint(eager), rtol=0, atol=1e-3)

    after(lambda pipeline: pipeline.load_lora_weights(lora_weights(1), adapter_name="style"))
    with torch.compiler.set_stance("fail_on_recompile"):
        after(
            lambda pipeline: pipeline.load_lora_weights(lora_weights(2), adapter_name="style", hotswap=True)
        )
    after(lambda pipeline: (pipeline.fuse_lora(["unet"], lora_scale=0.5), pipeline.unload_lora_weights()))
    assert all((earlier - later).abs().max() > 1e-2 for earlier, later in itertools.pairwise(images))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@torch.no_grad()
def test_stable_diffusions_vae_at_full_size(dtype, device):
    """Its attention has one head of 512. The CPU decodes a smaller image."""
    torch.manual_seed(0)
    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 4, "block_out_channels": (128, 256, 512, 512)}
    decoder = Decoder(in_channels=4, layers_per_block=2, **blocks).to(device, dtype).eval()
    latent = torch.randn(1, 4, 64, 48) if device == "cuda" else torch.randn(1, 4, 4, 6)
    assert_as_accurate_as_eager(compiled(decoder), decoder, {"sample": latent}, calls=3)
