"""An epilogue with several large operands must not crowd the accumulator out of the registers."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.hopper import assembler_log, halves, pinned
from support.lowered import GPU_TARGETS, run_and_check

from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates


def with_residual(x, weight, residual):
    return residual + F.linear(x, weight)


def gated(x, weight, gate, wide):
    up = F.linear(x, weight)
    return up, F.silu(gate) * up, wide + up


def choose_first(monkeypatch):
    """For one multiprocessor, so that a small product gets the tiles of a large one."""
    monkeypatch.setattr(
        choose,
        "gpu_candidates",
        lambda shape, gpu: gpu_candidates(shape, replace(gpu, multiprocessors=1)),
    )


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(("width", "loads_first"), [(64, True), (256, False)])
def test_only_a_tile_that_fits_is_loaded_ahead_of_the_product(target, width, loads_first):
    with pinned(m=128, n=width):
        text = run_and_check(with_residual, halves((128, 256), (256, 256), (128, 256)), target).text["gpu"]
    assert (text.index("tile.load") < text.index("gpu.wgmma")) == loads_first


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_a_large_epilogue_gets_warps_of_its_own_though_it_stores_float32(target, monkeypatch):
    choose_first(monkeypatch)
    operands = [*halves((256, 1024), (768, 1024), (256, 768)), torch.randn(256, 768)]
    record = run_and_check(gated, operands, target)
    assert record.text["gpu"].count("gpu.role") == 3
    assert " 0 bytes spill stores" in assembler_log(record.code["ptx"][0])
