"""Whole models on a CPU, by their least time, which other processes disturb little.

Its arguments name the models, and the default is all. Those with torchao's weights need torchao.
`OMP_NUM_THREADS` sets the number of threads.
"""

import sys
import time
from functools import partial

import torch
import transformers as hf

from stepwell.accuracy import judge
from stepwell.cli.benchmark.measure import _Draws, _warm_results
from stepwell.cli.benchmark.steps import Decoding, Training, Workload
from stepwell.cli.benchmark.workloads import WORKLOADS

ROUNDS = 9
COMPILERS = {
    "eager": lambda model: model,
    "inductor": torch.compile,
    "stepwell": partial(torch.compile, backend="stepwell", options={"fallback": "error"}),
}


def tokens(*shape):
    return torch.randint(8000, shape)


def bert(dtype):
    return Workload("", hf.BertModel(hf.BertConfig()).eval().to(dtype), {"input_ids": tokens(8, 128)})


def resnet50(dtype):
    model = WORKLOADS["resnet50"]("cpu", batch=4, length=224)
    return Workload("", model.model.to(dtype), {"pixel_values": model.inputs["pixel_values"].to(dtype)})


def llama(length, bits=None):
    """Four layers of TinyLlama. One token follows 64 in a static cache."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8000, num_hidden_layers=4, **sizes))
    model = model.eval().bfloat16()
    if bits:
        from torchao import quantization as ao

        int4 = partial(ao.IntxWeightOnlyConfig, torch.int4, ao.PerGroup(128))
        ao.quantize_(model, ao.Int8WeightOnlyConfig() if bits == 8 else int4())
    if length > 1:
        return Workload("", model, {"input_ids": tokens(1, length), "use_cache": False, "logits_to_keep": 1})
    inputs = {"input_ids": tokens(1, 1), "position_ids": torch.full((1, 1), 64)}
    return Decoding("", model, inputs, prompt=tokens(1, 64), cache_length=256)


def training(model, **inputs):
    return Training("", model.train(), inputs, autocast=False, has_random_ops=False)


def transformer_training():
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config, ids = hf.GPT2Config(vocab_size=8000, n_embd=256, n_layer=4, n_head=4, **dropout), tokens(4, 128)
    return training(hf.GPT2LMHeadModel(config), input_ids=ids, labels=ids, use_cache=False)


def resnet_training():
    config = hf.ResNetConfig(layer_type="basic", depths=[1] * 4, hidden_sizes=[64, 128, 256, 512])
    model = hf.ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 96, 96).to(memory_format=torch.channels_last)
    return training(model, pixel_values=images, labels=torch.randint(2, (8,)))


MODELS = {
    **{name: partial(WORKLOADS[name], "cpu") for name in ("gpt2_prefill", "t5", "wav2vec2")},
    "bert": partial(bert, torch.float32),
    "resnet50": partial(resnet50, torch.float32),
    "bert_bf16": partial(bert, torch.bfloat16),
    "resnet50_bf16": partial(resnet50, torch.bfloat16),
    **{
        f"llama_{length}{suffix}": partial(llama, length, bits)
        for length in (1, 128)
        for suffix, bits in (("", None), ("_int8", 8), ("_int4", 4))
    },
    "transformer_training": transformer_training,
    "resnet_training": resnet_training,
}


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = MODELS[name]()
    steps = {label: workload.make_step(wrap) for label, wrap in COMPILERS.items()}
    accuracy = judge(_Draws(workload, COMPILERS["stepwell"], _warm_results(steps["stepwell"]), "cpu"))
    rounds = [[min(seconds(step), seconds(step)) for step in steps.values()] for _ in range(ROUNDS)]
    *peers, ours = least = [1000 * min(times) for times in zip(*rounds, strict=True)]
    verdict = "" if accuracy.holds else accuracy.problem
    print(f"{name:22}", *(f"{ms:9.1f}" for ms in least), f"{min(peers) / ours:8.2f}x", verdict, flush=True)


if __name__ == "__main__":
    print(f"{'ms':22}", *(f"{label:>9}" for label in COMPILERS), " speed-up")
    for name in sys.argv[1:] or MODELS:
        measure(name)
