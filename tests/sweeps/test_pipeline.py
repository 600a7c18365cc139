import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
from support import tiny_models
from support.backends import DEVICES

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


@pytest.mark.parametrize("placement", DEVICES + ["offloaded"] * ("cuda" in DEVICES))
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
