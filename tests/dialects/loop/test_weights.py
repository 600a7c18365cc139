"""What is done to weights: nothing by default, and once under `freeze`."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.backends import on_each_device
from torch import nn

import stepwell
from stepwell.backends.runtime.frozen import KeptBuffers
from stepwell.dialects.host.ops import Alloc, Keep, Launch


class NormedConvolution(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight / self.weight.norm(dim=(0, 1), keepdim=True), self.bias)


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(NormedConvolution(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU()).to(device).eval()


def frozen(model):
    return torch.compile(model, backend="stepwell", options={"freeze": True, "fallback": "error"})


@pytest.fixture
def kept(monkeypatch):
    """Weak references to the buffers that each first call keeps."""
    seen, remember = [], KeptBuffers.remember

    def watch(self, weights, buffers):
        seen.append([weakref.ref(buffer) for buffer in buffers])
        remember(self, weights, buffers)

    monkeypatch.setattr(KeptBuffers, "remember", watch)
    torch.compiler.reset()
    with torch.no_grad():
        yield seen


def test_merged_products_read_the_weights_where_they_are():
    weights = [torch.rand(96, 64).half() for _ in range(3)]
    report = stepwell.inspect(
        lambda x, ws: [F.linear(x, w) for w in ws], [torch.rand(40, 64).half(), weights]
    )
    program = stepwell.parse(report.ir("loop")).last
    (launch,) = program.body.find(Launch)
    assert set(program.body.arguments) <= set(launch.buffers)
    assert [alloc.type.shape for alloc in program.body.find(Alloc)] == [(40, 96)] * 3


def test_only_the_constants_that_each_call_needs_are_kept():
    with torch.no_grad():
        report = stepwell.inspect(network(0), [torch.rand(2, 8, 40)], options={"freeze": True})
    (keep,) = stepwell.parse(report.ir("loop")).find(Keep)
    assert [buffer.shape for buffer in keep.buffers] == [(8, 8, 3)]
    after_keep = list(keep.parent)[list(keep.parent).index(keep) :]
    assert len([op for op in after_keep if isinstance(op, Launch)]) == 1


@on_each_device
def test_each_instance_is_folded_once_and_freed_with_its_weights(device, kept):
    models, x = [network(seed, device) for seed in range(2)], torch.rand(2, 8, 40, device=device)
    for model in models * 3:
        torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(kept) == 2
    del model
    models.pop()
    gc.collect()
    assert [[buffer() is not None for buffer in buffers] for buffers in kept] == [[True], [False]]


@on_each_device
def test_weights_that_move_are_folded_again(device, kept):
    model, x = network(0, device), torch.rand(2, 8, 40, device=device)
    frozen(model)(x)
    for parameter in model.parameters():
        parameter.data = parameter.data * 2
    torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(kept) == 2


def loading(model):
    model.load_state_dict(network(1).state_dict())


def stepping(compiles=False, **settings):
    def step(model):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        step = torch.optim.Adam(model.parameters(), lr=0.1, **settings).step
        (torch.compile(step, backend="stepwell") if compiles else step)()

    return step


@on_each_device
@pytest.mark.parametrize(
    "update",
    [loading, stepping(), stepping(fused=True), stepping(compiles=True)],
    ids=["load_state_dict", "step", "fused step", "compiled step"],
)
def test_weights_that_are_updated_are_folded_again(device, kept, update):
    models, x = [network(0, device) for _ in range(2)], torch.rand(2, 8, 40, device=device)
    for model in models:
        frozen(model)(x)
    update(models[0])
    for model in models * 2:
        torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(kept) == 3


@on_each_device
def test_weights_without_version_counters_are_folded_once(device, kept):
    with torch.inference_mode():
        model, x = network(0, device), torch.rand(2, 8, 40, device=device)
        for _ in range(2):
            torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(kept) == 1
