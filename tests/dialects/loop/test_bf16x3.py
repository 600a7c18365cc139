"""Large float32 products go to the tensor cores as bf16x3, and lose nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.lowered import GPU_TARGETS, assert_as_accurate_as_eager, compile_recording, device_of

from stepwell.dialects.loop.transforms import bf16x3

pytestmark = pytest.mark.parametrize("target", GPU_TARGETS[:2])


def operands(target, monkeypatch):
    """The emulator gets smaller ones."""
    torch.manual_seed(0)
    m, k, n = (70, 300, 90) if target == "emulator" else (749, 4096, 1000)
    if target == "emulator":
        monkeypatch.setattr(bf16x3, "MIN_MULTIPLICATIONS", 0)
        monkeypatch.setattr(bf16x3, "MIN_REUSE", 2)
    return [torch.randn(rows, k, device=device_of(target)) for rows in (m, n)]


@pytest.mark.parametrize("prepare", [torch.sin, torch.exp], ids=["cancelling", "positive"])
def test_the_result_is_as_accurate_as_eager(prepare, target, monkeypatch):
    def function(x, weight):
        return F.linear(prepare(x), prepare(weight))

    inputs = operands(target, monkeypatch)
    compiled, record = compile_recording(function, target)
    assert_as_accurate_as_eager(compiled, function, inputs)
    assert "bf16.bf16" in "".join(record.code["ptx"])


def test_extremes_come_through(target, monkeypatch):
    x, weight = operands(target, monkeypatch)
    weight[0], weight[0, 0], weight[1:, 0] = 0, 1, weight[1:, 0].sign() / 4
    x[:4, 0] = torch.tensor([math.inf, -math.inf, math.nan, torch.finfo(torch.float32).max])
    got, want = compile_recording(F.linear, target)[0](x, weight), F.linear(x, weight)
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-3)
    assert torch.equal(got[3:, 0], x[3:, 0])
