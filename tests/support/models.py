"""Holding whole models to the accuracy rule."""

import copy
from functools import cache

import torch

from stepwell.accuracy import Sample, judge, perturbed
from support.backends import compiled
from support.tiny_models import placed


def redrawn(inputs, number):
    """Floats are perturbed, and tokens change places."""
    inputs = dict(perturbed(inputs, number))
    for name, ids in inputs.items():
        if number and name.endswith("input_ids"):
            order = torch.randperm(ids.numel(), generator=torch.Generator().manual_seed(number))
            inputs[name] = ids.flatten()[order].view(ids.shape)
    return inputs


def assert_as_accurate_as_eager(run, model, inputs, calls=1):
    """`run` stands in for `model`. On a GPU, the second call records a CUDA graph and the third replays."""
    weight, wide = next(model.parameters()), copy.deepcopy(model).double()

    def given(number, dtype=weight.dtype):
        return placed(redrawn(inputs, number), weight.device, dtype)

    @cache
    @torch.no_grad()
    def references(number):
        return model(**given(number))[0], wide(**given(number, torch.float64))[0]

    for _ in range(calls):
        accuracy = judge(lambda number: Sample(run(**given(number))[0].detach(), *references(number)))
        assert accuracy.holds, accuracy.problem


@torch.no_grad()
def assert_one_graph_serves(build, dtype, calls, device):
    """`build` gives a model and its inputs for the sizes of each call."""
    model = build()[0].to(device).type(dtype)
    run = compiled(model, fullgraph=True, dynamic=len(calls) > 1)
    for call, sizes in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_as_accurate_as_eager(run, model, build(*sizes)[1])
