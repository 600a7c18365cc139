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

ROUNDS, GROUP = 9, 128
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


class PackedLinear(torch.nn.Module):
    """Its int4 weights lie two in a byte, where torchao's take a byte each."""

    def __init__(self, linear):
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(2, keepdim=True) / 7
        codes = (groups / scales).round().add(8).to(torch.uint8).flatten(1)
        self.scales = torch.nn.Buffer(scales)
        self.packed = torch.nn.Buffer(codes[:, ::2] | codes[:, 1::2] << 4)

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).view(len(self.packed), -1, GROUP)
        return torch.nn.functional.linear(x, ((codes.to(x.dtype) - 8) * self.scales).flatten(1))


def quantise(model, weights):
    if weights == "packed":
        for name, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                model.set_submodule(name, PackedLinear(module))
    elif weights:
        from torchao import quantization as ao

        int4 = partial(ao.IntxWeightOnlyConfig, torch.int4, ao.PerGroup(GROUP))
        ao.quantize_(model, ao.Int8WeightOnlyConfig() if weights == "int8" else int4())


def llama(length, weights):
    """Four layers of TinyLlama. One token follows 64 in a static cache."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8000, num_hidden_layers=4, **sizes))
    model = model.eval().bfloat16()
    quantise(model, weights)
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
        f"llama_{length}_{weights}".rstrip("_"): partial(llama, length, weights)
        for length in (1, 128)
        for weights in ("", "int8", "int4", "packed")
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
