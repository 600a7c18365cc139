"""Holding whole models to the accuracy rule."""

import copy

import torch

from stepwell.accuracy import Accuracy
from support.backends import compiled
from support.tiny_models import placed


def assert_as_accurate_as_eager(run, model, inputs, calls=1):
    """`run` stands in for `model`. On a GPU, the second call records a CUDA graph and the third replays."""
    weight = next(model.parameters())
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(**placed(inputs, weight.device, torch.float64))[0]
        want = model(**placed(inputs, weight.device, weight.dtype))[0]
    for _ in range(calls):
        got = run(**placed(inputs, weight.device, weight.dtype))[0].detach()
        assert got.shape == want.shape
        accuracy = Accuracy.of(got, want, exact)
        assert accuracy.holds, str(accuracy)


@torch.no_grad()
def assert_one_graph_serves(build, dtype, calls, device):
    """`build` gives a model and its inputs for the sizes of each call."""
    model = build()[0].to(device).type(dtype)
    run = compiled(model, fullgraph=True, dynamic=len(calls) > 1)
    for call, sizes in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_as_accurate_as_eager(run, model, build(*sizes)[1])
