import pytest
import torch
import transformers as hf
from support import tiny_models
from support.backends import Interpreted, compiled, on_each_device
from support.models import assert_as_accurate_as_eager, assert_one_graph_serves
from support.resources import graph_launches, tensor_bytes
from support.tiny_models import INFERENCE, placed

from stepwell.dialects.graph.algebra import Attention

on_each_model = pytest.mark.parametrize("name", INFERENCE)


def built(name, device="cpu"):
    build, dtype, sizes = INFERENCE[name]
    model, inputs = build(*sizes[0])
    return model.to(device).type(dtype), inputs


def compiled_with(model, **options):
    return torch.compile(model, backend="stepwell", options={"fallback": "error", **options})


@on_each_device
@on_each_model
@torch.no_grad()
def test_changing_sizes(name, device):
    """Dynamo compiles for the first sizes, then for any, and once more for a batch of one."""
    model, (build, _, calls) = built(name, device)[0], INFERENCE[name]
    run = compiled(model, fullgraph=True)
    for sizes in calls:
        assert_as_accurate_as_eager(run, model, build(*sizes)[1], calls=3)


@on_each_device
@pytest.mark.parametrize(
    ("build", "dtype", "calls"),
    [
        (tiny_models.wav2vec2_bert, torch.float32, [(2, 20), (3, 37)]),
        (tiny_models.t5, torch.float16, [(2, 10), (3, 17)]),
        (tiny_models.unet, torch.float32, [(2, 10), (3, 14)]),
    ],
)
def test_one_dynamic_graph_serves_changing_sizes(build, dtype, calls, device):
    assert_one_graph_serves(build, dtype, calls, device)


@on_each_model
@torch.no_grad()
def test_in_the_emulator(name):
    model, (build, _, calls) = built(name)[0], INFERENCE[name]
    run = compiled_with(model, target="emulator")
    for sizes in calls:
        assert_as_accurate_as_eager(run, model, build(*sizes)[1])


@on_each_device
@on_each_model
@torch.no_grad()
def test_frozen(name, device):
    model, inputs = built(name, device)
    assert_as_accurate_as_eager(compiled_with(model, freeze=True), model, inputs, calls=3)


@on_each_device
@on_each_model
def test_without_no_grad_memory_is_flat_and_calls_replay(name, device):
    model, inputs = built(name, device)
    run = compiled(model)
    assert_as_accurate_as_eager(run, model, inputs, calls=3)

    def held_after(calls):
        for _ in range(calls):
            assert run(**placed(inputs, device, model.dtype))[0].requires_grad
        return tensor_bytes(device)

    assert held_after(2) >= held_after(30)
    if device == "cuda":
        with graph_launches() as launches:
            held_after(5)
        assert launches.call_count >= 5


@pytest.mark.parametrize("name", ["wav2vec2", "wav2vec2_bert", "t5_fp16", "gpt2", "unet_fp16"])
def test_without_no_grad_attention_stays_fused(name):
    (model, inputs), counts = built(name), []
    for recording in (False, True):
        compile = Interpreted()
        with torch.set_grad_enabled(recording):
            compile(model)(**placed(inputs, "cpu", model.dtype))
        counts.append(len(compile.ops(Attention)))
    assert counts[1] == counts[0] > 0


@on_each_device
@pytest.mark.parametrize("family", ["wav2vec2", "wav2vec2-bert"])
@torch.no_grad()
def test_speech_at_full_width_in_float32(family, device):
    """With torch's default flags, which give convolutions TF32 and matrix products none."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, num_hidden_layers=1, vocab_size=32)
    model = hf.AutoModelForCTC.from_config(config).to(device).eval()
    shape = (2, 32_000) if model.main_input_name == "input_values" else (2, 99, 160)
    assert_as_accurate_as_eager(compiled(model), model, {model.main_input_name: torch.randn(shape)}, calls=3)
