"""Large float32 products go to the tensor cores as bf16x3, and lose nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.lowered import (
    GPU_TARGETS,
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    lowered_kernels,
)

from stepwell.dialects.loop.transforms import bf16x3
from stepwell.dialects.tile.ops import Load

each_target = pytest.mark.parametrize("target", GPU_TARGETS[:2])


@pytest.fixture(params=["stored parts", "parts in registers"])
def inputs(request, target, monkeypatch):
    """The emulator gets smaller ones."""
    torch.manual_seed(0)
    m, k, n = (70, 300, 90) if target == "emulator" else (749, 4096, 1000)
    if request.param == "parts in registers":
        m, k, n = (40, 256, 300) if target == "emulator" else (100, 4096, 1000)
        monkeypatch.setattr(bf16x3, "MIN_WITH_A_PROLOGUE", 0)
    elif target == "emulator":
        monkeypatch.setattr(bf16x3, "MIN_MULTIPLICATIONS", 0)
        monkeypatch.setattr(bf16x3, "MIN_REUSE", 2)
    return [torch.randn(rows, k, device=device_of(target)) for rows in (m, n)]


@each_target
@pytest.mark.parametrize("prepare", [torch.sin, torch.exp], ids=["cancelling", "positive"])
def test_the_result_is_as_accurate_as_eager(prepare, target, inputs):
    def function(x, weight):
        return F.linear(prepare(x), prepare(weight))

    compiled, record = compile_recording(function, target)
    assert_as_accurate_as_eager(compiled, function, inputs)
    assert "bf16.bf16" in "".join(record.code["ptx"])


@each_target
def test_extremes_come_through(target, inputs):
    x, weight = inputs
    weight[0], weight[0, 0], weight[1:, 0] = 0, 1, weight[1:, 0].sign() / 4
    x[:4, 0] = torch.tensor([math.inf, -math.inf, math.nan, torch.finfo(torch.float32).max])
    got, want = compile_recording(F.linear, target)[0](x, weight), F.linear(x, weight)
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-3)
    assert torch.equal(got[3:, 0], x[3:, 0])


def test_a_matrix_is_split_from_shared_memory_whichever_way_it_lies():
    x, weight = torch.empty(64, 1184), torch.empty(1184, 1000)
    for each in (weight, weight.T.contiguous().T):
        product = lowered_kernels(torch.mm, x, each)[1]
        assert product.schedule.prologue_in_registers and not product.body.find(Load)
