"""Experts, attention variants and quantised weights, as transformers and torchao have them."""

import copy

import pytest
import torch
import transformers as hf
from support.backends import compiled, on_each_device
from torch.nn.attention import flex_attention as flex

from stepwell.accuracy import Sample, judge

BF16, EXPERTS, VOCABULARY = torch.bfloat16, 8, 96
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
MIXTURES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}


def build(family, device, dtype, settings=(), **implementations):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SMALL, **dict(settings))
    return hf.AutoModelForCausalLM.from_config(config, **implementations).to(device, dtype)


def tokens(device, number=0, shape=(2, 19)):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(number)).to(device)


def logits(model, run, ids):
    with torch.no_grad():
        return run(input_ids=ids, use_cache=False).logits


def gradients(model, run, ids):
    model.zero_grad()
    run(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def check(measure, model, reference, shapes=((2, 19),)):
    """`reference` has the same weights, and an implementation that takes float64."""
    run, exact = compiled(model, dynamic=len(shapes) > 1), copy.deepcopy(reference).double()
    for shape in shapes:

        def draw(number, shape=shape):
            ids = tokens(model.device, number, shape)
            return Sample(*(measure(*pair, ids) for pair in ((model, run), (reference,) * 2, (exact,) * 2)))

        accuracy = judge(draw)
        assert accuracy.holds, accuracy.problem


@torch.no_grad()
def mixture(family, device, dtype, implementation):
    """Each token ranks the experts by wide margins, so that no rounding changes its route."""
    model = build(family, device, dtype, MIXTURES[family], experts_implementation=implementation)
    model.model.embed_tokens.weight[:, :EXPERTS] = torch.rand(VOCABULARY, EXPERTS).argsort() / 2
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(torch.eye(EXPERTS, SMALL["hidden_size"]))
    return model


@on_each_device
@pytest.mark.parametrize(
    ("family", "dtype", "implementation", "measure"),
    [
        ("mixtral", BF16, "grouped_mm", logits),
        ("mixtral", torch.float32, "grouped_mm", gradients),
        ("qwen3_moe", BF16, "grouped_mm", gradients),
        ("qwen3_moe", BF16, "batched_mm", logits),
    ],
)
def test_a_mixture_of_experts(family, dtype, implementation, measure, device):
    check(measure, *(mixture(family, device, dtype, each) for each in (implementation, "eager")))


@on_each_device
def test_a_mixture_of_experts_at_any_length(device):
    models = (mixture("qwen3_moe", device, BF16, each) for each in ("grouped_mm", "eager"))
    check(logits, *models, shapes=((2, 19), (3, 70)))


@on_each_device
@pytest.mark.parametrize("measure", [logits, gradients])
@pytest.mark.parametrize("implementation", ["eager", "flex_attention"])
def test_gemma_2_caps_its_scores(implementation, measure, device, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # Only Inductor lacks the CPU's gradients.
    settings = {"attn_logit_softcapping": 0.05, "query_pre_attn_scalar": 1, "sliding_window": 8}
    models = (
        build("gemma2", device, BF16, settings, attn_implementation=x) for x in (implementation, "eager")
    )
    check(measure, *models)


def recipes():
    from torchao import quantization as ao

    return {
        "int8_weights": ao.Int8WeightOnlyConfig(version=2),
        "int8": ao.Int8DynamicActivationInt8WeightConfig(version=2),
        "int4_weights": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "float8_weights": ao.Float8WeightOnlyConfig(),
        "float8": ao.Float8DynamicActivationFloat8WeightConfig(),
    }


@on_each_device
@pytest.mark.parametrize("recipe", ["int8_weights", "int8", "int4_weights", "float8_weights", "float8"])
def test_a_recipe_of_torchao(recipe, device, monkeypatch):
    """Quantising an activation magnifies roundings, so the measure is what quantising itself costs."""
    from torchao.quantization import quant_api, quantize_

    monkeypatch.setattr(quant_api, "_check_hardware_support", lambda *_: None)  # A CPU has `_scaled_mm` too.
    # Held to AVX2 on a processor with VNNI, oneDNN saturates the sums of `_int_mm`.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, ids = build("llama", device, BF16), tokens(device)
    whole = logits(model, model, ids).float()
    quantize_(model, recipes()[recipe])
    want, got = (logits(model, run, ids).float() for run in (model, compiled(model, fullgraph=True)))
    assert (got - want).norm() <= (want - whole).norm()
