"""Whole models give eager's loss and gradients with no fallback, and settle on a few graphs."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import training_models
from support.backends import compiled, on_each_device
from support.models import redrawn
from support.training_models import NO_DROPOUT, seed_all

from stepwell.accuracy import Sample, distance, judge, magnitude

MODELS = {
    "keyword_spotting": partial(training_models.keyword_spotting, **NO_DROPOUT),
    "recognition": partial(training_models.recognition, **NO_DROPOUT),
    "gpt2": training_models.gpt2,
    "t5": training_models.t5,
    "unet": training_models.unet,
}
CASES = [(name, torch.float32) for name in MODELS]
CASES += [("keyword_spotting", torch.float16), ("recognition", torch.bfloat16), ("gpt2", torch.bfloat16)]


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def exact_ctc(monkeypatch):
    """Dynamo leaves this loss to eager, where its float32 rounding would drown that of the model."""
    ctc_loss = F.ctc_loss
    monkeypatch.setattr(
        F, "ctc_loss", lambda x, *rest, **named: ctc_loss(x.double(), *rest, **named).to(x.dtype)
    )


def on(device, inputs, dtype=torch.float32):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return {name: move(x) for name, x in inputs.items()}


def loss_and_gradients(model, run, inputs, seed=0, autocast=torch.float32):
    """A layer that LayerDrop leaves out has no gradients."""
    seed_all(seed)
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast != torch.float32):
        loss = run(**inputs)[0]
    loss.backward()
    return {"loss": loss.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_trains_as_eager(model, run, inputs, device, seed=0, autocast=torch.float32):
    """All gradients together meet the accuracy rule, and a small one cannot hide behind the others."""
    precise = copy.deepcopy(model).double()

    def results(number):
        given = redrawn(inputs, number)
        exact = loss_and_gradients(precise, precise, on(device, given, torch.float64), seed)
        want, got = (loss_and_gradients(model, f, on(device, given), seed, autocast) for f in (model, run))
        return got, want, exact

    def draw(number):
        runs = results(number) if number else (got, want, exact)
        return Sample(*(torch.cat([each[name].flatten() for name in exact]) for each in runs))

    got, want, exact = results(0)
    assert got.keys() == want.keys()
    last_place = torch.finfo(autocast).eps
    losses = [each.pop("loss") for each in (got, want, exact)]
    torch.testing.assert_close(losses[0], losses[1], rtol=4 * last_place, atol=0)
    accuracy = judge(draw, autocast)
    assert accuracy.holds, accuracy.problem
    largest = max(map(magnitude, exact.values()))
    for name, gradient in exact.items():
        allowed = max(8 * distance(want[name], gradient), 32 * last_place * magnitude(gradient))
        assert distance(got[name], gradient) <= max(allowed, last_place * largest / 16), name


@on_each_device
@pytest.mark.parametrize(("name", "autocast"), CASES, ids=str)
@torch._dynamo.config.patch(use_numpy_random_stream=True)
def test_the_loss_and_the_gradients_are_eagers(device, name, autocast):
    model, inputs = MODELS[name]()
    run = compiled(model.to(device))
    for seed in range(3):
        assert_trains_as_eager(model, run, inputs, device, seed, autocast)


@on_each_device
@torch._dynamo.config.patch(use_numpy_random_stream=True)
def test_recognition_at_changing_lengths(device):
    model = MODELS["recognition"]()[0].to(device)
    run = compiled(model)
    for step, length in enumerate((800, 930, 1010, 700, 1130, 1240, 860, 990)):
        with torch.compiler.set_stance("fail_on_recompile" if step > 4 else "default"):
            assert_trains_as_eager(model, run, MODELS["recognition"](length=length)[1], device, step)


@on_each_device
def test_spec_augment_and_layer_drop_stop_compiling(device):
    """With Dynamo's default of tracing NumPy's random numbers, and with dropout."""
    model, inputs = training_models.keyword_spotting(layerdrop=0.5)
    run, inputs = compiled(model.to(device)), on(device, inputs)
    dropped = set()
    for step in range(40):
        with torch.compiler.set_stance("fail_on_recompile" if step >= 10 else "default"):
            gradients = loss_and_gradients(model, run, inputs, step)
        assert gradients["wav2vec2.masked_spec_embed"].any()
        dropped.add(frozenset(gradients))
    assert len(dropped) == 4


@on_each_device
@torch._dynamo.config.patch(use_numpy_random_stream=True)
def test_gradient_checkpointing(device):
    model, inputs = MODELS["keyword_spotting"]()
    model.gradient_checkpointing_enable()
    assert_trains_as_eager(model.to(device), compiled(model), inputs, device)
