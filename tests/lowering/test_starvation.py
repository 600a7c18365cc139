"""By the cost model, no large memory-bound kernel is far from the speed of memory."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.eager import check_gradients
from support.lowered import GPU_TARGETS, device_of, lowered_kernels, run_and_check

from stepwell.dialects.loop.transforms import directions
from stepwell.dialects.targets.gpu import GPUS
from stepwell.lowering.schedules.gpu import streaming
from stepwell.lowering.schedules.gpu.streaming_work import Work
from stepwell.lowering.schedules.shape import KernelShape


def pooled_norm(x, w):
    return F.max_pool2d(F.batch_norm(x, None, None, w, w, True).relu(), 3, 2, 1)


def subsampled_norm(x, w):
    return F.batch_norm(x, None, None, w, w, True)[:, :, ::2, ::2]


def grouped_norm(x, w):
    return F.silu(F.group_norm(x, len(w) // 4, w, w))


def three_layouts(x, w):
    return x.contiguous().tanh() * x.float().contiguous() + x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("function", [pooled_norm, subsampled_norm, grouped_norm, three_layouts])
def test_kernels_fill_the_machine(function, layout):
    x = torch.empty(48, 96, 100, 100, memory_format=layout, requires_grad=True)
    for kernel in lowered_kernels(function, x, torch.empty(96, requires_grad=True), level="loop"):
        bounds = Work(KernelShape(kernel)).bounds(kernel.schedule, GPUS["sm_90"])
        assert bounds.cycles < 3 * bounds.memory + 20_000, kernel.label


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sum_over_several_short_axes(target, layout):
    def compile(function, **more):
        torch.compiler.reset()
        return torch.compile(function, backend="stepwell", options={"target": target}, **more)

    def make():
        device = device_of(target)
        return torch.randn(11, 4, 46, 50).to(device, memory_format=layout), torch.rand(4).to(device) + 1

    check_gradients(compile, subsampled_norm, make, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_total_is_finished_by_its_reader(target, dynamic):
    def function(x):
        scale = x.abs().amax()
        return F.rms_norm(x / scale, x.shape[1:]), scale

    assert run_and_check(function, [torch.randn(130, 700)], target, dynamic=dynamic).launches == 2


def test_a_large_sum_down_columns_reads_whole_lines_and_spreads_its_blocks():
    x = torch.empty(32768, 1536, dtype=torch.bfloat16)
    first, last = lowered_kernels(lambda x: x.sum(0), x, level="loop")
    (columns,) = KernelShape(first).streamed()
    assert first.schedule.extent(columns.name) >= 64
    assert (first.schedule.starts_late, last.schedule.starts_late) == (True, False)


def test_two_blocks_of_a_norms_gradient_share_a_multiprocessor():
    x, w = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((32768, 1024), 1024))
    kernels = lowered_kernels(lambda x, w: F.layer_norm(x, w.shape, w, w), x, w, level="loop")
    assert [kernel.schedule.occupancy for kernel in kernels][:2] == [1, 2]


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_that_run_backwards_and_start_late(target, dynamic):
    def function(x):
        return (x - x.mean(0)).softmax(1).T.contiguous()

    with (
        patch.object(directions, "_bytes", return_value=1 << 30),
        patch.object(streaming, "_would_crowd", return_value=True),
    ):
        record = run_and_check(function, [torch.randn(300, 70)], target, dynamic=dynamic)
    assert "backwards = true" in record.text["loop"]
    assert "gpu.await_previous" not in record.text["gpu"]
