"""What people run today: language models, dense, sparse and quantized, vision models, and their training.

A GPU runs them at their real widths in bfloat16. A CPU runs narrow ones in float32. They are built as those
of `workloads.py` are.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from stepwell.cli.benchmark.steps import Decoding, Training, Workload, cache_length_for, choose
from stepwell.dialects.core.errors import StepwellError

RESIDUAL_SCALE = 0.1

_NARROW: dict[str, Any] = {
    "vocab_size": 8000,
    "hidden_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
"""A language model on a CPU."""


def _dtype(device: str) -> torch.dtype:
    return choose(device, gpu=torch.bfloat16, cpu=torch.float32)


def _for_inference(model: Any, device: str) -> Any:
    return torch.nn.Module.to(model, device, _dtype(device)).eval()


def _named(device: str, name: str) -> str:
    return choose(device, gpu=name, cpu=f"a narrow model like {name}")


def _llama(device: str, **sizes: Any) -> Any:
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    sizes |= choose(device, gpu={}, cpu=_NARROW | {"intermediate_size": 1536})
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))


def _llama_1b(device: str, layers: int = 16) -> tuple[str, Any]:
    model = _llama(
        device,
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
    )
    return _named(device, f"{layers} layers of Llama 3.2 1B"), model


def _llama_8b(device: str) -> tuple[str, Any]:
    model = _llama(device, vocab_size=32000, hidden_size=4096, intermediate_size=14336, num_hidden_layers=4)
    return _named(device, "4 layers of Llama 3 8B"), model


def _moe(device: str) -> tuple[str, Any]:
    sizes: dict[str, Any] = {
        "vocab_size": 32000,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    }
    sizes |= choose(device, gpu={}, cpu=_NARROW | {"moe_intermediate_size": 128, "num_experts": 16})
    return _named(device, "2 layers of Qwen3 30B-A3B"), hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes))


def _quantized_llama(device: str, what: str, recipe: Callable[[Any], Any]) -> tuple[str, Any]:
    try:
        torchao = importlib.import_module("torchao.quantization")
    except ModuleNotFoundError as error:
        raise StepwellError(f"this workload needs {error.name}: pip install torchao") from None
    name, model = _llama_8b(device)
    torchao.quantize_(_for_inference(model, device).model, recipe(torchao))
    return f"{name} with torchao's {what}", model


def _tokens(model: Any, device: str, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=device)


def _decoding(name: str, model: Any, device: str, batch: int, length: int) -> Workload:
    room = cache_length_for(length := length or choose(device, gpu=512, cpu=64))
    return Decoding(
        f"{name} on {batch} x 1 token, with a static KV cache of {room} that starts with {length}",
        model,
        {
            "input_ids": _tokens(model, device, batch, 1),
            "position_ids": torch.full((batch, 1), length, device=device),
        },
        prompt=_tokens(model, device, batch, length),
        cache_length=room,
        tokens_per_step=batch,
        fallback="allow",
    )


def _prefill(name: str, model: Any, device: str, batch: int, length: int, **inputs: Any) -> Workload:
    inputs = {"input_ids": _tokens(model, device, batch, length), "use_cache": False, **inputs}
    return Workload(f"{name} on {batch} x {length} tokens", model, inputs, fallback="allow")


def _training(description: str, model: Any, device: str, **inputs: Any) -> Workload:
    return Training(
        f"{description}, forward and backward",
        model.to(device).train(),
        inputs,
        autocast=choose(device, gpu=True, cpu=False),
        autocast_dtype=torch.bfloat16,
        has_random_ops=False,
        fallback="allow",
    )


def llama_decode(device: str, batch: int = 1, length: int = 0) -> Workload:
    name, model = _llama_1b(device)
    return _decoding(name, _for_inference(model, device), device, batch, length)


def llama_decode_batch(device: str, batch: int = 32, length: int = 0) -> Workload:
    name, model = _llama_8b(device)
    return _decoding(name, _for_inference(model, device), device, batch, length)


def llama_int8_decode(device: str, batch: int = 1, length: int = 0) -> Workload:
    name, model = _quantized_llama(device, "int8 weights", lambda ao: ao.Int8WeightOnlyConfig())
    return _decoding(name, model, device, batch, length)


def moe_decode(device: str, batch: int = 4, length: int = 0) -> Workload:
    name, model = _moe(device)
    return _decoding(name, _for_inference(model, device), device, batch, length)


def llama_prefill(device: str, batch: int = 1, length: int = 0) -> Workload:
    (name, model), length = _llama_8b(device), length or choose(device, gpu=4096, cpu=256)
    return _prefill(name, _for_inference(model, device), device, batch, length, logits_to_keep=1)


def llama_fp8_prefill(device: str, batch: int = 1, length: int = 0) -> Workload:
    name, model = _quantized_llama(
        device,
        "float8 weights and activations",
        lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    )
    return _prefill(name, model, device, batch, length or choose(device, gpu=4096, cpu=256), logits_to_keep=1)


def moe_prefill(device: str, batch: int = 1, length: int = 0) -> Workload:
    (name, model), length = _moe(device), length or choose(device, gpu=2048, cpu=128)
    return _prefill(name, _for_inference(model, device), device, batch, length)


def bert_padded(device: str, batch: int = 0, length: int = 0) -> Workload:
    batch, length = batch or choose(device, gpu=64, cpu=2), length or choose(device, gpu=384, cpu=128)
    model, shortest = _for_inference(hf.BertModel(hf.BertConfig()), device), max(length // 12, 1)
    lengths = torch.randint(shortest, length + 1, (batch, 1), device=device)
    return Workload(
        f"BERT-base on {batch} texts of {shortest} to {length} tokens, padded",
        model,
        {
            "input_ids": _tokens(model, device, batch, length),
            "attention_mask": (torch.arange(length, device=device) < lengths).long(),
        },
        fallback="allow",
    )


def _resnet50() -> Any:
    """Its residual branches start small, as is usual. Otherwise its gradients in bfloat16 are chaotic."""
    config = hf.ResNetConfig()
    config.num_labels = 1000
    model: Any = hf.ResNetForImageClassification(config)
    for stage in model.resnet.encoder.stages:
        for layer in stage.layers:
            torch.nn.init.constant_(layer.layer[-1].normalization.weight, RESIDUAL_SCALE)
    return model.to(memory_format=torch.channels_last)


def _images(device: str, batch: int, side: int) -> tuple[str, torch.Tensor]:
    batch, side = batch or choose(device, gpu=64, cpu=4), side or choose(device, gpu=224, cpu=96)
    images = torch.randn(batch, 3, side, side, device=device).to(memory_format=torch.channels_last)
    return f"ResNet-50, channels last, on {batch} images of {side} x {side}", images


def resnet50(device: str, batch: int = 0, length: int = 0) -> Workload:
    description, images = _images(device, batch, length)
    inputs = {"pixel_values": images.to(_dtype(device))}
    return Workload(description, _for_inference(_resnet50(), device), inputs, fallback="allow")


def flux(device: str, batch: int = 1, length: int = 0) -> Workload:
    from diffusers import FluxTransformer2DModel  # It is slow to import.

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=_dtype(device))

    heads, patches, words = choose(device, gpu=(24, 4096, 512), cpu=(4, 256, 32))
    model, patches = (
        FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=heads),
        length or patches,
    )
    return Workload(
        f"{_named(device, 'three blocks of FLUX.1')} on {batch} x {patches} patches and {words} tokens",
        _for_inference(model, device),
        {
            "hidden_states": noise(batch, patches, 64),
            "encoder_hidden_states": noise(batch, words, 4096),
            "pooled_projections": noise(batch, 768),
            "timestep": noise(batch).abs(),
            "img_ids": noise(patches, 3),
            "txt_ids": noise(words, 3),
        },
        fallback="allow",
    )


def _language_training(name: str, model: Any, device: str, batch: int, length: int) -> Workload:
    ids, description = _tokens(model, device, batch, length), f"{name} on {batch} x {length} tokens"
    return _training(description, model, device, input_ids=ids, labels=ids, use_cache=False)


def llama_train(device: str, batch: int = 2, length: int = 0) -> Workload:
    name, model = _llama_1b(device, layers=4)
    return _language_training(name, model, device, batch, length or choose(device, gpu=2048, cpu=128))


def gpt2_train(device: str, batch: int = 0, length: int = 0) -> Workload:
    batch, length = batch or choose(device, gpu=8, cpu=1), length or choose(device, gpu=1024, cpu=128)
    config = hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, n_positions=max(length, 1024))
    return _language_training("GPT-2 124M without dropout", hf.GPT2LMHeadModel(config), device, batch, length)


def resnet50_train(device: str, batch: int = 0, length: int = 0) -> Workload:
    description, images = _images(device, batch, length)
    labels = torch.randint(1000, (len(images),), device=device)
    return _training(description, _resnet50(), device, pixel_values=images, labels=labels)


MODERN_WORKLOADS: dict[str, Callable[..., Workload]] = {
    build.__name__: build
    for build in (
        llama_decode,
        llama_decode_batch,
        llama_prefill,
        llama_int8_decode,
        llama_fp8_prefill,
        moe_prefill,
        moe_decode,
        bert_padded,
        flux,
        resnet50,
        llama_train,
        gpt2_train,
        resnet50_train,
    )
}
