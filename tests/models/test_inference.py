"""Small versions of the target models match eager, with no fallback."""

import pytest
import torch
from support import tiny_models
from support.backends import Interpreted, compiled, on_each_device
from support.models import assert_as_accurate_as_eager, assert_one_graph_serves

from stepwell.dialects.graph.algebra import Attention

MODELS = {
    "wav2vec2": (tiny_models.wav2vec2, torch.float32, [(2, 800), (3, 1130)]),
    "wav2vec2_bert": (tiny_models.wav2vec2_bert, torch.float32, [(3, 37)]),
    "t5": (tiny_models.t5, torch.float16, [(3, 17)]),
    "gpt2": (tiny_models.gpt2, torch.bfloat16, [(2, 10), (3, 17)]),
    "unet": (tiny_models.unet, torch.float32, [(3, 14)]),
}
"""Tracing is slow, so each model runs in one dtype. T5 in float16 has ops that it lacks in float32.

Symbolic sizes are slower still, so three of the models get theirs in `make models`.
"""


@pytest.mark.sampled
@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_every_call(device, name):
    assert_one_graph_serves(*MODELS[name], device)


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gpt2_generates_eagers_tokens(device, cache):
    model, inputs = tiny_models.gpt2()
    model, inputs = model.to(device), tiny_models.placed(inputs, device)
    settings = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    want = model.generate(**inputs, **settings)
    model.forward = compiled(model.forward, fullgraph=True)
    got = model.generate(**inputs, **settings)
    torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits))


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_gpt2_attention_is_fused(implementation):
    model, inputs = tiny_models.gpt2()
    model.set_attn_implementation(implementation)
    compile = Interpreted()
    assert_as_accurate_as_eager(compile(model), model, {"input_ids": inputs["input_ids"], "use_cache": False})
    attentions = compile.ops(Attention)
    assert len(attentions) == model.config.n_layer
    if implementation == "sdpa":
        assert all(op.causal and op.mask is None and op.bias is None for op in attentions)
