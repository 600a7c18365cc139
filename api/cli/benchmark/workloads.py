"""The workloads: real architectures with random weights, and their main operators alone.

A GPU runs them in float16. A CPU runs them in float32 and on shorter inputs, so that a run takes minutes.
A builder is called with its device as torch's default, and a `batch` or a `length` of 0 means the usual one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch.nn import functional as F

from stepwell.cli.benchmark.modern_workloads import MODERN_WORKLOADS
from stepwell.cli.benchmark.steps import (
    ChangingLengths,
    Decoding,
    Generation,
    Training,
    Workload,
    cache_length_for,
    choose,
)
from stepwell.dialects.core.errors import StepwellError

SAMPLES_PER_SECOND = 16_000
FEATURES_PER_SECOND = 50
KEYWORDS = 12


def _dtype(device: str, wide: bool = False) -> torch.dtype:
    return torch.float32 if wide else choose(device, gpu=torch.float16, cpu=torch.float32)


def _for_inference(model: Any, device: str, wide: bool = False) -> Any:
    return torch.nn.Module.to(model, device, _dtype(device, wide)).eval()


def _noise(device: str, *shape: int, wide: bool = False) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=_dtype(device, wide))


def wav2vec2(device: str, batch: int = 1, length: int = 0) -> Workload:
    seconds = length or choose(device, gpu=10, cpu=2)
    return Workload(
        f"wav2vec2-base with a CTC head on {batch} x {seconds} seconds of audio",
        _for_inference(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), device),
        {"input_values": _noise(device, batch, seconds * SAMPLES_PER_SECOND)},
    )


def wav2vec2_lengths(device: str, batch: int = 1, length: int = 0) -> Workload:
    """No two clips have as many frames. The spare ones are for the steps that are not timed."""
    seconds, timed = length or choose(device, gpu=15, cpu=3), choose(device, gpu=200, cpu=20)
    frames = (
        FEATURES_PER_SECOND + torch.randperm((seconds - 1) * FEATURES_PER_SECOND, device="cpu")[: timed + 16]
    )
    if len(frames) < timed + 16:
        raise StepwellError(f"clips of up to {seconds} seconds have too few lengths; give a greater length")
    samples = frames * (SAMPLES_PER_SECOND // FEATURES_PER_SECOND) + torch.randint_like(frames, 80, 400)
    return ChangingLengths(
        f"wav2vec2-base on {timed} x {batch} clips of 1 to {seconds} seconds, no length twice",
        _for_inference(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), device),
        {"input_values": [_noise(device, batch, count) for count in samples.tolist()]},
        steps_per_round=timed,
        most_rounds=1,
        repeats_shapes=False,
    )


def xls_r(device: str, batch: int = 1, length: int = 0) -> Workload:
    seconds = length or choose(device, gpu=15, cpu=2)
    config = hf.Wav2Vec2Config(
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        conv_bias=True,
    )
    return Workload(
        f"XLS-R 300M with a CTC head, in float32, on {batch} x {seconds} seconds of audio",
        _for_inference(hf.Wav2Vec2ForCTC(config), device, wide=True),
        {"input_values": _noise(device, batch, seconds * SAMPLES_PER_SECOND, wide=True)},
    )


def wav2vec2_bert(device: str, batch: int = 1, length: int = 0, wide: bool = False) -> Workload:
    seconds = length or choose(device, gpu=10, cpu=2)
    return Workload(
        f"w2v-BERT 2.0{' in float32' if wide else ''} on {batch} x {seconds} seconds of features",
        _for_inference(hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig()), device, wide),
        {"input_features": _noise(device, batch, seconds * FEATURES_PER_SECOND, 160, wide=wide)},
    )


def t5(device: str, batch: int = 1, length: int = 128, wide: bool = False) -> Workload:
    size, config = choose(
        device,
        gpu=("base", hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)),
        cpu=("small", hf.T5Config()),
    )
    ids = torch.randint(config.vocab_size, (batch, length), device=device)
    return Workload(
        f"t5-{size}{' in float32' if wide else ''}, encoder and decoder, on {batch} x {length} tokens each",
        _for_inference(hf.T5Model(config), device, wide),
        {"input_ids": ids, "decoder_input_ids": ids, "use_cache": False},
    )


def _gpt2(device: str, positions: int) -> Any:
    config = hf.GPT2Config()
    config.n_positions = max(config.n_positions, positions)
    return _for_inference(hf.GPT2LMHeadModel(config), device)


def _tokens(device: str, *shape: int) -> torch.Tensor:
    return torch.randint(hf.GPT2Config().vocab_size, shape, device=device)


def gpt2_prefill(device: str, batch: int = 0, length: int = 0) -> Workload:
    batch, length = batch or choose(device, gpu=8, cpu=1), length or choose(device, gpu=512, cpu=128)
    return Workload(
        f"GPT-2 124M on {batch} x {length} tokens",
        _gpt2(device, length),
        {"input_ids": _tokens(device, batch, length), "use_cache": False},
    )


def gpt2_decode(device: str, batch: int = 1, length: int = 256) -> Workload:
    room = cache_length_for(length)
    return Decoding(
        f"GPT-2 124M on {batch} x 1 token, with a static KV cache of {room} that starts with {length}",
        _gpt2(device, room),
        {"input_ids": _tokens(device, batch, 1), "position_ids": torch.tensor([[length]], device=device)},
        prompt=_tokens(device, batch, length),
        cache_length=room,
        tokens_per_step=batch,
    )


def gpt2_generate(device: str, batch: int = 1, length: int = 0) -> Workload:
    new_tokens, rounds = length or choose(device, gpu=64, cpu=8), 7
    positions = 16 + (rounds + 8) * new_tokens
    return Generation(
        f"GPT-2 124M's generate() for {batch} x {new_tokens} tokens, its cache never the same length twice",
        _gpt2(device, positions),
        {"input_ids": _tokens(device, batch, positions)},
        first_prompt=8,
        new_tokens=new_tokens,
        steps_per_round=1,
        most_rounds=rounds,
        repeats_shapes=False,
        tokens_per_step=batch * new_tokens,
    )


def unet(device: str, batch: int = 2, length: int = 0) -> Workload:
    # Only this workload needs diffusers, which is slow to import.
    from diffusers import UNet2DConditionModel

    side = length or choose(device, gpu=64, cpu=16)
    model = _for_inference(UNet2DConditionModel(sample_size=side, cross_attention_dim=768), device)
    return Workload(
        f"Stable Diffusion 1.4's UNet, channels last, on {batch} x {side} x {side} latents and 64 tokens",
        model.to(memory_format=torch.channels_last),
        {
            "sample": _noise(device, batch, 4, side, side),
            "timestep": torch.ones(1, dtype=torch.int64, device=device),
            "encoder_hidden_states": _noise(device, batch, 64, 768),
        },
    )


def wav2vec2_train(device: str, batch: int = 0, length: int = 1) -> Workload:
    """LayerDrop is off so that every step does the same work."""
    config, clips = hf.Wav2Vec2Config(layerdrop=0.0), batch or choose(device, gpu=32, cpu=2)
    config.num_labels = KEYWORDS
    model: Any = hf.Wav2Vec2ForSequenceClassification(config)
    model.freeze_feature_encoder()
    return Training(
        f"wav2vec2-base, forward and backward, classifying {clips} x {length} seconds of audio",
        model.to(device).train(),
        {
            "input_values": torch.randn(clips, length * SAMPLES_PER_SECOND, device=device),
            "labels": torch.randint(KEYWORDS, (clips,), device=device),
        },
        autocast=choose(device, gpu=True, cpu=False),
    )


class _Operator(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, operands: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        return (self.function(*operands),)


def _alone(description: str, function: Callable[..., torch.Tensor], *operands: torch.Tensor) -> Workload:
    """Rounds are long, so that a launch's latency does not count."""
    return Workload(description, _Operator(function), {"operands": operands}, steps_per_round=64)


def matmul(device: str, batch: int = 1, length: int = 0) -> Workload:
    side = length or choose(device, gpu=4096, cpu=512)
    x, weight = _noise(device, batch, side, side), _noise(device, side, side)
    return _alone(f"a linear layer of {side} x {side} on {batch * side} rows", F.linear, x, weight)


def attention(device: str, batch: int = 0, length: int = 0) -> Workload:
    batch, length = batch or choose(device, gpu=8, cpu=1), length or choose(device, gpu=2048, cpu=256)
    operands = (_noise(device, batch, 12, length, 64) for _ in range(3))
    description = f"attention with 12 heads of 64 on {batch} x {length} tokens"
    return _alone(description, F.scaled_dot_product_attention, *operands)


def layer_norm(device: str, batch: int = 0, length: int = 1024) -> Workload:
    rows = batch or choose(device, gpu=65536, cpu=2048)
    operands = _noise(device, rows, length), _noise(device, length), _noise(device, length)
    return _alone(
        f"a layer norm of {rows} rows of {length}",
        lambda x, *affine: F.layer_norm(x, [length], *affine),
        *operands,
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "wav2vec2": wav2vec2,
    "wav2vec2_bert": wav2vec2_bert,
    "t5": t5,
    "t5_fp32": partial(t5, wide=True),
    "gpt2_prefill": gpt2_prefill,
    "gpt2_decode": gpt2_decode,
    "unet": unet,
    "wav2vec2_train": wav2vec2_train,
    "wav2vec2_lengths": wav2vec2_lengths,
    "gpt2_generate": gpt2_generate,
    "xls_r": xls_r,
    "wav2vec2_bert_fp32": partial(wav2vec2_bert, wide=True),
    "matmul": matmul,
    "attention": attention,
    "layer_norm": layer_norm,
    **MODERN_WORKLOADS,
}
