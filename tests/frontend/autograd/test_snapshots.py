"""Gradients use what an input held when it was read, though the forward pass then overwrites it."""

import pytest
import torch
from support.backends import compiled
from support.eager import same, seeded


def scaled_in_place(state, weight):
    return state.mul_(weight)


def cloned_before_an_update(state, weight):
    result = state.clone() * weight
    state.add_(1)
    return result


def recomputed_from_a_view(state, weight):
    result = (state.t().split(2)[1].t() * 2).sin() * weight[2:4]
    with torch.no_grad():
        state.mul_(3)
    return result


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [scaled_in_place, cloned_before_an_update, recomputed_from_a_view])
def test_two_steps_before_one_backward_pass(on, step, dynamic):
    results = []
    for run in (step, compiled(step, fullgraph=True, dynamic=dynamic)):
        state, weight = seeded(lambda: (on.randn(3, 7)[:, 1:], on.randn(6).requires_grad_()))
        (run(state, weight).sum() + run(state, weight).sum()).backward()
        results.append((state, weight.grad))
    same(results[1], results[0])
