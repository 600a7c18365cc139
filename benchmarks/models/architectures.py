"""Architectures that are not among the workloads, for `stepwell bench FILE.py:NAME`.

Those whose names end in `_loss` train, with `NAME:train`. The others infer in bfloat16. All have their real
widths and random weights. Run as a script, this prints every name as the benchmark takes it.
"""

import torch
import transformers as hf

CLASSES = 1000


def _images(device, batch, side):
    return torch.randn(batch, 3, side, side, device=device)


def _tokens(config, device, batch, length):
    return torch.randint(4, config.vocab_size, (batch, length), device=device)


def _inference(kind, config, device, **inputs):
    with torch.device(device):
        model = kind(config).to(torch.bfloat16)
    return model, {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}


def _training(kind, config, device, **inputs):
    with torch.device(device):
        return kind(config), inputs


def _classifier(kind, config, device, batch, side):
    config.num_labels = CLASSES
    labels = torch.randint(CLASSES, (batch,), device=device)
    return _training(kind, config, device, pixel_values=_images(device, batch, side), labels=labels)


def swin(device, batch=64, length=224):
    return _inference(hf.SwinModel, hf.SwinConfig(), device, pixel_values=_images(device, batch, length))


def segformer(device, batch=8, length=512):
    config = hf.SegformerConfig(hidden_sizes=[64, 128, 320, 512], num_labels=150)
    images = _images(device, batch, length)
    return _inference(hf.SegformerForSemanticSegmentation, config, device, pixel_values=images)


def dinov2(device, batch=16, length=518):
    config = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=length)
    return _inference(hf.Dinov2Model, config, device, pixel_values=_images(device, batch, length))


def whisper(device, batch=4, length=64):
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.WhisperConfig(d_model=512, use_cache=False, **sizes)
    return _inference(
        hf.WhisperForConditionalGeneration,
        config,
        device,
        input_features=torch.randn(batch, 80, 3000, device=device),
        decoder_input_ids=_tokens(config, device, batch, length),
    )


def whisper_decoder(device, batch=1, length=16):
    config = hf.WhisperConfig(d_model=512, decoder_layers=6, decoder_attention_heads=8, decoder_ffn_dim=2048)
    config.use_cache = False
    return _inference(
        hf.WhisperForCausalLM,
        config,
        device,
        input_ids=_tokens(config, device, batch, length),
        encoder_outputs=torch.randn(1, batch, 1500, 512, device=device),
    )


def deberta(device, batch=16, length=384):
    config = hf.DebertaV2Config(
        hidden_size=768,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        share_att_key=True,
    )
    return _inference(hf.DebertaV2Model, config, device, input_ids=_tokens(config, device, batch, length))


def vae_decoder(device, batch=1, length=64):
    from diffusers.models.autoencoders.vae import Decoder

    sizes = {
        "in_channels": 4,
        "block_out_channels": (128, 256, 512, 512),
        "up_block_types": ("UpDecoderBlock2D",) * 4,
    }
    latents = torch.randn(batch, 4, length, length, device=device)
    return _inference(lambda sizes: Decoder(**sizes), sizes, device, sample=latents)


def convnext_loss(device, batch=64, length=224):
    return _classifier(hf.ConvNextForImageClassification, hf.ConvNextConfig(), device, batch, length)


def mobilenet_loss(device, batch=96, length=224):
    return _classifier(hf.MobileNetV2ForImageClassification, hf.MobileNetV2Config(), device, batch, length)


def regnet_loss(device, batch=32, length=224):
    return _classifier(hf.RegNetForImageClassification, hf.RegNetConfig(), device, batch, length)


def vit_loss(device, batch=64, length=224):
    config = hf.ViTConfig(num_hidden_layers=6, image_size=length)
    return _classifier(hf.ViTForImageClassification, config, device, batch, length)


def bart_loss(device, batch=16, length=256):
    sizes = {"layers": 3, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.BartConfig(d_model=768, use_cache=False, **sizes)
    text, summary = (_tokens(config, device, batch, n) for n in (length, max(length // 2, 1)))
    return _training(hf.BartForConditionalGeneration, config, device, input_ids=text, labels=summary)


def qwen3_loss(device, batch=4, length=1024):
    config = hf.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=32000,
        use_cache=False,
    )
    text = _tokens(config, device, batch, length)
    return _training(hf.Qwen3ForCausalLM, config, device, input_ids=text, labels=text)


if __name__ == "__main__":
    for build in swin, segformer, dinov2, whisper, whisper_decoder, deberta, vae_decoder:
        print(f"{__file__}:{build.__name__}")
    for build in convnext_loss, mobilenet_loss, regnet_loss, vit_loss, bart_loss, qwen3_loss:
        print(f"{__file__}:{build.__name__}:train")
