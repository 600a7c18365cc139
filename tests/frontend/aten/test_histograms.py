"""`histc` and `bincount`."""

import pytest
import torch
from support.backends import compiled
from support.eager import EXACT, both_refuse, check

from stepwell.frontend.aten.builder import OpBuilder


@pytest.fixture(params=[False, True], ids=["as_traced", "in_copies"])
def counting(request, monkeypatch):
    """Only a GPU counts into several copies, so a CPU has to be told to."""
    if request.param:
        monkeypatch.setattr(OpBuilder, "on_cpu", False)


@pytest.fixture
def sizes_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


@pytest.mark.parametrize("length", [100, 4000])
def test_histc_leaves_out_what_is_not_in_its_range(on, counting, length):
    def make():
        x = on.whole(7, length, low=-30, high=30) / 4
        x[0, :2] = on.tensor([float("nan"), float("inf")])
        return (x,)

    check(compiled, lambda x: x.histc(10, -5, 5), make, **EXACT)


def test_histc_finds_its_own_range(on):
    def histc(x):
        return x.histc(7)

    run = compiled(histc, fullgraph=True)
    for x in (on.randn(500), on.randn(1).repeat(500)):
        assert run(x).tolist() == histc(x).tolist()
    both_refuse(run, histc, lambda: (on.randn(500).log(),))


def test_bincount(on, counting, sizes_from_data):
    def count(x, weights):
        return x.bincount(), x.bincount(weights, minlength=20)

    check(compiled, count, lambda: (on.whole(900, low=0, high=9, dtype=torch.int32), on.whole(900)), **EXACT)


def test_bincount_refuses_a_negative_element(on, sizes_from_data):
    run = compiled(lambda x: x.bincount(), fullgraph=True)
    for values in ([2, -1], [-2, -1]):
        both_refuse(run, torch.bincount, lambda values=values: (on.tensor(values),))
