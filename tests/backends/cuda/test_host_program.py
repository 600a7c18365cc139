"""Whole programs for a GPU, with their launchers and CUDA graphs, on a stand-in for the driver."""

import networkx as nx
import pytest
import torch
from support.eager import LOOSE, agree, check_gradients

from stepwell.backends.cuda import ordering
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options


@pytest.fixture
def compiled(stand_in_gpu):
    def compiled(function, freeze=False, **settings):
        torch.compiler.reset()
        backend = make_backend(Options(freeze=freeze), stand_in_gpu.compile)
        return torch.compile(function, backend=backend, **settings)

    return compiled


def layers(x, total):
    for _ in range(3):
        x = x.softmax(0).cumsum(1)
    total.add_(x.sum())
    return torch.linalg.inv(x[:2, :2] + torch.eye(2)).exp(), x, x.t()[1:]


def test_launches_and_replays_give_eagers_results(stand_in_gpu, compiled):
    run = compiled(layers, dynamic=True)
    for seed, rows in enumerate([5, 5, 5, 9, 5]):
        agree(run, layers, lambda rows=rows: (torch.randn(rows, 6), torch.ones(())), seed, **LOOSE)
    assert stand_in_gpu.launches and stand_in_gpu.replays == 3


def test_independent_kernels_wait_only_for_those_that_touch_their_memory(stand_in_gpu, compiled, monkeypatch):
    def function(*xs):
        results = [x.cumsum(0).sum() for x in xs]
        xs[0].mul_(results[1])
        return results

    monkeypatch.setattr(ordering, "LEAST_BYTES", 0)
    monkeypatch.setattr(ordering, "LEAST_WIDTH", 1)
    run = compiled(function)
    for seed in range(3):
        agree(run, function, lambda: [torch.randn(size) for size in (5, 70, 6)], seed, **LOOSE)
    assert stand_in_gpu.replays == 2
    assert not nx.is_semiconnected(stand_in_gpu.order.subgraph(next(iter(stand_in_gpu.graphs.values()))))


def test_a_training_step(compiled):
    def function(x, y):
        return (x * y).softmax(0).sum(1).sin()

    check_gradients(compiled, function, lambda: (torch.randn(5, 6), torch.randn(6)), **LOOSE)


@torch.no_grad()
def test_frozen_weights_are_folded_once_and_again_when_they_change(stand_in_gpu, compiled):
    weight = torch.nn.Parameter(torch.randn(6, 6))

    def function(x):
        return x * weight.softmax(0).sum(1)

    run, counts = compiled(function, freeze=True), []
    for seed in range(3):
        if seed == 2:
            weight.add_(torch.randn(6, 6))
        before = stand_in_gpu.launches + stand_in_gpu.replays
        agree(run, function, lambda: (torch.randn(5, 6),), seed, **LOOSE)
        counts.append(stand_in_gpu.launches + stand_in_gpu.replays - before)
    assert counts[1] == 1 < min(counts[0], counts[2])
