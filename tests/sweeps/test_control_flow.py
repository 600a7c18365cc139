"""Each kind of control flow with changing lengths, in training, on a GPU and exported."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.backends import DEVICES, compiled
from support.control_flow import FUNCTIONS, converging, counted, nested
from support.eager import EXACT, LOOSE, Inputs, agree, check_gradients, same, seeded
from support.lowered import compile_recording
from torch._higher_order_ops import associative_scan

import stepwell
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options


@pytest.fixture(params=DEVICES)
def on(request):
    return Inputs(request.param)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients(on, function):
    check_gradients(compiled, function, lambda: (on.randn(3, 4), on.randn(4, 4) / 2), **LOOSE)


def test_a_generic_associative_scan_trains(on):
    def function(x):
        return associative_scan(lambda a, b: a * b, x.sin(), 0, combine_mode="generic")

    check_gradients(compiled, function, lambda: (on.randn(6, 3),), **LOOSE)


@pytest.mark.parametrize("function", FUNCTIONS)
@torch.no_grad()
def test_one_graph_serves_every_length(on, function):
    run = compiled(function, fullgraph=True, dynamic=True)
    for seed, rows in enumerate((3, 6, 2, 7)):
        agree(run, function, lambda rows=rows: (on.randn(rows, 5), on.randn(5, 5) / 2), seed, **LOOSE)


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_trains_inside_cond(on, sign):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).contiguous()

    def function(x):
        return torch.cond(x.square().sum() * sign > 0, attend, torch.sin, (x * 2,))

    check_gradients(compiled, function, lambda: (on.randn(1, 2, 8, 16) / 2,), **LOOSE)


@pytest.mark.parametrize("function", [counted, converging, nested])
def test_regions_run_on_a_gpu(stand_in_gpu, function):
    torch.compiler.reset()
    run = torch.compile(function, backend=make_backend(Options(fallback="error"), stand_in_gpu.compile))
    agree(run, function, lambda: (torch.randn(4, 5), torch.randn(5, 5) / 2), **LOOSE)
    assert stand_in_gpu.launches


def test_a_model_with_regions_exports(tmp_path):
    def function(x, w):
        return converging(counted(nested(x, w)[0] + x, w), w)

    x, w, rows = torch.randn(6, 5), torch.randn(5, 5), torch.export.Dim("rows", min=2)
    options = {"fallback": "error"}
    stepwell.export(function, (x, w), tmp_path / "f", dynamic_shapes=({0: rows}, None), options=options)
    same(stepwell.load(tmp_path / "f")(x[:4], w), function(x[:4], w), **LOOSE)


@torch.no_grad()
def test_the_example_decodes_as_generate_does_and_never_waits():
    decode = runpy.run_path(Path(__file__).parents[2] / "examples" / "greedy_decoding.py")["decode"]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, eos_token_id=None, initializer_range=1.0, **sizes
    )
    model, prompt = seeded(lambda: hf.LlamaForCausalLM(config).eval()), torch.tensor([[5, 6, 7]])
    run, record = compile_recording(decode, "cpu")
    same(run(model, prompt, 6), model.generate(prompt, max_new_tokens=6, do_sample=False)[:, 3:], **EXACT)
    host = record.text["loop"].partition("host.program")[2]
    assert "host.repeat 5" in host and not re.search(r"host\.(while|call|if)", host)
