"""Whole models to export, and to load in a process that has none of their code."""

import json
import subprocess
import sys

import torch
import transformers as hf
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import stepwell
from support import tiny_models
from support.eager import LOOSE, same

SERVER = """
import json, sys, torch, stepwell
results = {}
for name, calls in torch.load("calls.pt").items():
    run = stepwell.load(f"{name}.stepwell", recompile=False)
    results[name] = [y if torch.is_tensor(y := run(**call)) else y[0] for call in calls]
torch.save(results, "results.pt")
print(json.dumps(sorted({"torch._dynamo", "transformers", "diffusers", "sympy"} & set(sys.modules))))
"""


def wav2vec2():
    model, inputs = tiny_models.wav2vec2()
    shapes = {"input_values": {0: Dim("batch"), 1: Dim("length", min=400)}}
    return model, inputs, shapes, [tiny_models.wav2vec2(*size)[1] for size in ((1, 950), (3, 1130))]


def t5():
    def own(inputs):
        return inputs | {"decoder_input_ids": inputs["decoder_input_ids"][:, :5].clone()}

    (model, inputs), sizes = tiny_models.t5(), {0: Dim.AUTO, 1: Dim.AUTO}
    shapes = dict.fromkeys(inputs, sizes) | {"use_cache": None}
    return model, own(inputs), shapes, [own(tiny_models.t5(3, 17)[1])]


def unet():
    model, inputs = tiny_models.unet(1, 8)
    return model, inputs, None, [inputs]


def decoding(model):
    """A prompt, and then one token at a time."""
    cache = {"batch_size": 1, "max_cache_len": 16}
    model.generation_config = hf.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    tokens, spans = torch.randint(2, tiny_models.VOCAB, (1, 7)), ((0, 5), (5, 6), (6, 7))
    calls = [{"input_ids": tokens[:, a:b].clone(), "cache_position": torch.arange(a, b)} for a, b in spans]
    length = Dim("length", max=15)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    return TorchExportableModuleWithStaticCache(model.eval()), calls[0], shapes, calls


def gpt2():
    return decoding(tiny_models.gpt2()[0])


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return decoding(
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=tiny_models.VOCAB, num_hidden_layers=1, **sizes))
    )


def check_in_a_new_process(folder, builders):
    calls, wanted = {}, {}
    for build in builders:
        model, inputs, shapes, calls[build.__name__] = build()
        stepwell.export(
            model, (), folder / f"{build.__name__}.stepwell", inputs, shapes, options={"fallback": "error"}
        )
        with torch.no_grad():
            results = [model(**call) for call in calls[build.__name__]]
        wanted[build.__name__] = [y if torch.is_tensor(y) else y[0] for y in results]
    torch.save(calls, folder / "calls.pt")
    server = subprocess.run([sys.executable, "-c", SERVER], cwd=folder, capture_output=True, text=True)
    assert server.returncode == 0, server.stderr
    assert json.loads(server.stdout) == []
    for name, results in torch.load(folder / "results.pt").items():
        same(results, wanted[name], name, **LOOSE)
