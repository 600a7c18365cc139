"""Long runs stay bounded, and a model that is deleted is gone."""

import gc
import sys
import weakref

import pytest
import torch
from support.backends import compiled, on_each_device
from support.resources import heap_bytes, tensor_bytes
from torch import nn

from stepwell.backends.cpu import arenas
from stepwell.backends.llvm import machine

MEGABYTE = 1 << 20


def network(device):
    layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32), nn.Softmax(0)
    return nn.Sequential(*layers).to(device)


@pytest.mark.slow
@on_each_device
@torch.no_grad()
def test_ten_thousand_calls_over_five_hundred_shapes(device):
    """Each shape comes ten times in a row, which on a GPU records a graph for it."""
    model, x = network(device), torch.randn(600, 32, device=device)
    run = compiled(model, dynamic=True)

    def usage_after(rows):
        for count in rows:
            for _ in range(10):
                result = run(x[:count].clone())
        torch.testing.assert_close(result, model(x[:count]))
        del result
        return tensor_bytes(device), heap_bytes(), sys.getallocatedblocks()

    tensors, heap, objects = usage_after(range(100, 200))
    later_tensors, later_heap, later_objects = usage_after([*range(200, 600), *range(100, 600)])
    assert later_tensors <= tensors
    assert later_heap - heap < 8 * MEGABYTE
    assert later_objects - objects < 4500  # One for every second call.


def test_a_large_arena_serves_every_later_call_and_goes_with_the_last_graph(monkeypatch):
    def twice(x):
        return (x @ x.mT) @ x

    monkeypatch.setattr(arenas, "_in_use", weakref.WeakValueDictionary())  # Other tests' graphs may live on.
    torch.compiler.reset()
    run, addresses = compiled(twice, dynamic=True), []
    for rows in (1100, 1300, 1200, 1300):
        x = torch.randint(3, (rows, 8)).float()
        assert torch.equal(run(x), twice(x))
        addresses += [arena.data_ptr() for arena in arenas.shared_arenas().spare]
    assert len(addresses) == 4 and len(set(addresses[1:])) == 1
    shared = weakref.ref(arenas.shared_arenas())
    del run
    torch.compiler.reset()
    gc.collect()
    assert shared() is None


@pytest.mark.sampled
@on_each_device
@pytest.mark.parametrize("use", ["inference", "frozen", "training"])
def test_deleting_a_model_and_resetting_frees_its_weights_code_and_buffers(device, use, monkeypatch):
    code, load = [], machine.Library.__init__
    monkeypatch.setattr(
        machine.Library, "__init__", lambda self, *parts: load(self, *parts) or code.append(weakref.ref(self))
    )

    def live():
        model = network(device)
        run = torch.compile(model, backend="stepwell", options={"freeze": use == "frozen"})
        for _ in range(4):
            with torch.set_grad_enabled(use == "training"):
                result = run(torch.randn(50, 32, device=device))
            if use == "training":
                result.square().sum().backward()
        return [weakref.ref(weight) for weight in model.parameters()]

    torch.compiler.reset()
    before, weights = tensor_bytes(device), live()
    torch.compiler.reset()
    gc.collect()
    assert code
    assert [reference() for reference in (*weights, *code) if reference() is not None] == []
    assert tensor_bytes(device) <= before
