"""Sums down a product's columns join its epilogue, and a masked gradient is computed where it is read."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.lowered import GPU_TARGETS, check_training, lowered_kernels, run_and_check

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.module import Module
from stepwell.dialects.loop.costs import Bounds
from stepwell.dialects.loop.ops import Load, Store
from stepwell.lowering import pipeline
from stepwell.lowering.schedules import choose
from stepwell.lowering.settings import Settings

WGMMA_TARGETS = [target for target in GPU_TARGETS if target != "sm_80"]
BF16 = torch.bfloat16


def normalized(x, w, scale, padding=0):
    return F.batch_norm(F.conv2d(x, w, padding=padding), None, None, scale, scale, True).relu()


def two_layers(x, w, scale):
    return F.conv2d(normalized(x, w, scale), w.transpose(0, 1))


def column_sums(x, w):
    y = (x @ w).tanh()
    return y, y.float().sum(0), y.float().square().mean(0)


def images(*shape, make=torch.randn):
    return make(shape, dtype=BF16).contiguous(memory_format=torch.channels_last)


def large_layers():
    x, w = images(64, 128, 56, 56, make=torch.empty), images(256, 128, 1, 1, make=torch.empty)
    return [each.requires_grad_() for each in (x, w, torch.empty(256))]


def reads(kernel, elements):
    return {load.buffer for load in kernel.body.find(Load) if load.buffer.tensor.numel == elements}


@pytest.fixture
def always_fused():
    """Sizes that the emulator runs quickly would not repay it."""
    real = pipeline.nest_bounds

    def bounds(nest, gpu):
        found = real(nest, gpu)
        return Bounds(found.cycles, 1e9, found.memory)

    with patch.object(pipeline, "nest_bounds", bounds):
        yield


def with_epilogue_warps(warps):
    """A few persistent blocks, so that each takes several tiles."""
    real = choose.candidates_for

    def candidates(kernel, gpu):
        for each in real(kernel, gpu):
            changes = {"finishing_warps": warps, "resident_blocks": 2, "registers": None}
            yield replace(each, **changes) if each.rows else each

    return patch.object(choose, "candidates_for", candidates)


def test_no_kernel_reads_a_large_map_only_to_sum_it(always_fused):
    kernels = lowered_kernels(two_layers, *large_layers(), level="loop")
    summing = [kernel for kernel in kernels if any(store.over for store in kernel.body.find(Store))]
    assert len(summing) == 2
    streaming = [kernel for kernel in kernels if not kernel.schedule.rows]
    # One normalizes, and one gives the norm's gradient.
    assert [len(found) for kernel in streaming if (found := reads(kernel, 64 * 256 * 56 * 56))] == [1, 2]
    assert len(reads(summing[1], 64 * 256 * 56 * 56)) == 1


def test_a_masked_gradient_is_not_stored():
    x, scale = images(64, 256, 28, 28, make=torch.empty), torch.empty(256, requires_grad=True)
    function = lambda x, scale: F.batch_norm(x, None, None, scale, scale, True).relu()  # noqa: E731
    kernels = lowered_kernels(function, x.requires_grad_(), scale, level="loop")
    stores = [store for kernel in kernels for store in kernel.body.find(Store)]
    assert sum(store.buffer.tensor.numel == x.numel() for store in stores) == 2


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_gradient_that_is_masked_again(target):
    arguments = [images(9, 16, 24, 24), images(16, 16, 1, 1), torch.rand(16) + 0.5, images(9, 16, 24, 24)]
    check_training(two_layers, arguments, target)


@pytest.mark.parametrize("target", WGMMA_TARGETS)
@pytest.mark.parametrize(("warps", "dynamic"), [(0, False), (4, False), (8, True)])
def test_sums_of_ragged_tiles(target, warps, dynamic, always_fused):
    arguments = [torch.randn(700, 32, dtype=BF16), torch.randn(32, 72, dtype=BF16) / 8]
    with with_epilogue_warps(warps):
        record = run_and_check(column_sums, arguments, target, dynamic=dynamic)
    assert "with add over" in record.text["loop"]
    assert record.text["gpu"].count("gpu.role") == (3 if warps else 2)


@pytest.mark.slow
@pytest.mark.parametrize("target", WGMMA_TARGETS)
@pytest.mark.parametrize("skip", [(), ("stage-epilogue",)])
def test_statistics_of_a_padded_convolution(target, skip, always_fused):
    arguments = [images(5, 16, 58, 58) + 1, images(32, 16, 3, 3), torch.rand(32) + 0.5]
    with with_epilogue_warps(4):
        record = run_and_check(partial(normalized, padding=1), arguments, target, skip)
    assert "with add over" in record.text["loop"]


@pytest.mark.slow
@pytest.mark.parametrize("target", WGMMA_TARGETS)
@pytest.mark.parametrize("warps", [0, 4])
def test_sums_of_a_norms_gradient(target, warps, always_fused):
    arguments = [images(5, 32, 58, 58), images(48, 32, 1, 1), torch.rand(48) + 0.5, images(5, 32, 58, 58)]
    with with_epilogue_warps(warps):
        assert "with add over" in check_training(two_layers, arguments, target).text["loop"]


def test_a_schedule_must_keep_the_summed_rows(always_fused):
    kernel = lowered_kernels(two_layers, *large_layers(), level="loop")
    kernel = next(each for each in kernel if any(store.over for store in each.body.find(Store))).clone({})
    kernel.schedule = replace(kernel.schedule, tile=kernel.schedule.tile | {kernel.schedule.rows: 64})
    with pytest.raises(IRError, match="must be the points that share an element"):
        pipeline.Pipeline(Settings("sm_90")).to_tiles(Module(kernel))
