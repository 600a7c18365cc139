import pytest
import torch
from support import tiny_models
from support.backends import on_each_device
from transformers import CompileConfig

STRICT = {"backend": "stepwell", "options": {"fallback": "error"}}
STRATEGIES = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 20}, "beams": {"num_beams": 3}}


def prompted(build, device):
    model, inputs = build()
    return model.to(device), {name: inputs[name].to(device) for name in ("input_ids", "attention_mask")}


def generate(model, inputs, **settings):
    torch.manual_seed(0)
    found = model.generate(
        **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **settings
    )
    return found.sequences, found.logits


@on_each_device
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("build", [tiny_models.gpt2, tiny_models.t5], ids=["gpt2", "t5"])
def test_padded_batches_give_eagers_tokens(build, cache, strategy, device):
    model, inputs = prompted(build, device)
    settings = {"cache_implementation": cache, "disable_compile": True, **STRATEGIES[strategy]}
    want = generate(model, inputs, **settings)
    model.compile(**STRICT)
    torch.testing.assert_close(generate(model, inputs, **settings), want)


@on_each_device
def test_transformers_compiles_with_us_when_configured_to(device):
    model, inputs = prompted(tiny_models.gpt2, device)
    configuration = CompileConfig(backend="stepwell")
    configuration._compile_all_devices = True
    want = generate(model, inputs, cache_implementation="static", disable_compile=True)
    got = generate(model, inputs, cache_implementation="static", compile_config=configuration)
    torch.testing.assert_close(got, want)
    assert hasattr(model, "_compiled_call")
