"""A backward graph frees each saved tensor soon after its last reader."""

import pytest
import torch
from support.lowered import compile_recording
from torch.multiprocessing.reductions import StorageWeakRef

from stepwell.backends.cpu import runtime
from stepwell.dialects.host import releasing
from stepwell.frontend.autograd import saved_tensors

LAYERS = 4


def layers(x, weights):
    for weight in weights:
        x = (x @ weight).tanh()
    return x.sum()


@pytest.fixture
def saved_and_alive(monkeypatch):
    """The storages of the saved intermediates, and how many of them exist as each segment starts."""
    monkeypatch.setattr(releasing, "LEAST_SAVING", 0)
    monkeypatch.setattr(saved_tensors, "FEWEST_PARTS", 1000)
    saved, alive, load = [], [], runtime.load_segment

    def counting(*arguments):
        run = load(*arguments)
        return lambda *given: (alive.append(sum(not each.expired() for each in saved)), run(*given))

    monkeypatch.setattr(runtime, "load_segment", counting)
    return saved, alive


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_saved_tensors_go_one_by_one_unless_the_graph_is_retained(saved_and_alive, retain_graph, dynamic):
    saved, alive = saved_and_alive
    x, weights = torch.randn(48, 40), [torch.randn(40, 40).div(6).requires_grad_() for _ in range(LAYERS)]

    def note(tensor):
        if tensor.numel() == x.numel() and tensor.data_ptr() != x.data_ptr():
            saved.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = compile_recording(layers, "cpu", dynamic=dynamic)[0](x, weights)
    alive.clear()
    want = torch.autograd.grad(layers(x, weights), weights)
    for _ in range(2 if retain_graph else 1):
        torch.testing.assert_close(torch.autograd.grad(loss, weights, retain_graph=retain_graph), want)
    assert alive[0] == len(saved) >= LAYERS
    assert alive[-1] == len(saved) if retain_graph else alive[-1] <= len(saved) // 2
