"""The workloads: real architectures with random weights.

A GPU runs them in float16. A CPU runs them in float32 and on shorter inputs, so that a run takes minutes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers as hf

from stepwell.benchmark.steps import Decoding, Training, Workload

T = TypeVar("T")

SAMPLES_PER_SECOND = 16_000
FEATURES_PER_SECOND = 50
KEYWORDS = 12


def _choose(device: str, *, gpu: T, cpu: T) -> T:
    return cpu if device == "cpu" else gpu


def _dtype(device: str) -> torch.dtype:
    return _choose(device, gpu=torch.float16, cpu=torch.float32)


def _for_inference(model: Any, device: str, dtype: torch.dtype | None = None) -> Any:
    return torch.nn.Module.to(model, device, dtype or _dtype(device)).eval()


def _noise(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=_dtype(device))


def wav2vec2(device: str) -> Workload:
    seconds = _choose(device, gpu=10, cpu=2)
    return Workload(
        f"wav2vec2-base with a CTC head on {seconds} seconds of audio",
        _for_inference(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), device),
        {"input_values": _noise(device, 1, seconds * SAMPLES_PER_SECOND)},
    )


def wav2vec2_bert(device: str) -> Workload:
    seconds = _choose(device, gpu=10, cpu=2)
    return Workload(
        f"w2v-BERT 2.0 on {seconds} seconds of features",
        _for_inference(hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig()), device),
        {"input_features": _noise(device, 1, seconds * FEATURES_PER_SECOND, 160)},
    )


def t5(device: str, dtype: torch.dtype | None = None) -> Workload:
    config = hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    ids = torch.randint(config.vocab_size, (1, 128), device=device)
    return Workload(
        "t5-base, encoder and decoder, on 128 tokens each",
        _for_inference(hf.T5Model(config), device, dtype),
        {"input_ids": ids, "decoder_input_ids": ids, "use_cache": False},
    )


def t5_fp32(device: str) -> Workload:
    return t5(device, torch.float32)


def gpt2_prefill(device: str) -> Workload:
    config, (batch, length) = hf.GPT2Config(), _choose(device, gpu=(8, 512), cpu=(1, 128))
    return Workload(
        f"GPT-2 124M on {batch} x {length} tokens",
        _for_inference(hf.GPT2LMHeadModel(config), device),
        {"input_ids": torch.randint(config.vocab_size, (batch, length), device=device), "use_cache": False},
    )


def gpt2_decode(device: str) -> Workload:
    config, held = hf.GPT2Config(), 256
    return Decoding(
        f"GPT-2 124M on one token, with a static KV cache of {config.n_positions} that starts with {held}",
        _for_inference(hf.GPT2LMHeadModel(config), device),
        {
            "input_ids": torch.randint(config.vocab_size, (1, 1), device=device),
            "position_ids": torch.tensor([[held]], device=device),
        },
        prompt=torch.randint(config.vocab_size, (1, held), device=device),
        cache_length=config.n_positions,
    )


def unet(device: str) -> Workload:
    # Only this workload needs diffusers, which is slow to import.
    from diffusers import UNet2DConditionModel

    side = _choose(device, gpu=64, cpu=16)
    return Workload(
        f"the Stable Diffusion 1.4 UNet on two {side} x {side} latents and 64 text tokens",
        _for_inference(UNet2DConditionModel(sample_size=side, cross_attention_dim=768), device),
        {
            "sample": _noise(device, 2, 4, side, side),
            "timestep": torch.ones(1, dtype=torch.int64, device=device),
            "encoder_hidden_states": _noise(device, 2, 64, 768),
        },
    )


def wav2vec2_train(device: str) -> Workload:
    """LayerDrop is off so that every step does the same work."""
    config, clips = hf.Wav2Vec2Config(layerdrop=0.0), _choose(device, gpu=32, cpu=2)
    config.num_labels = KEYWORDS
    model: Any = hf.Wav2Vec2ForSequenceClassification(config)
    model.freeze_feature_encoder()
    return Training(
        f"wav2vec2-base, forward and backward, classifying {clips} clips of one second",
        model.to(device).train(),
        {
            "input_values": torch.randn(clips, SAMPLES_PER_SECOND, device=device),
            "labels": torch.randint(KEYWORDS, (clips,), device=device),
        },
        autocast=_choose(device, gpu=True, cpu=False),
    )


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    build.__name__: build
    for build in (wav2vec2, wav2vec2_bert, t5, t5_fp32, gpt2_prefill, gpt2_decode, unet, wav2vec2_train)
}
