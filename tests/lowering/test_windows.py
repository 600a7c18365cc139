"""Depthwise and narrow grouped convolutions on a GPU, in all three directions."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.hopper import halves
from support.lowered import GPU_TARGETS, run_and_check

import stepwell
from stepwell.dialects.loop.ops import Kernel, Load
from stepwell.dialects.loop.transforms import windows
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates


def in_all_directions(stride, dilation, groups):
    def function(x, weight, grad):
        ones, padding = [1] * (x.dim() - 2), [n // 2 for n in weight.shape[2:]]
        geometry = (
            [stride * n for n in ones],
            padding,
            [dilation * n for n in ones],
            False,
            [0] * len(ones),
            groups,
        )
        gradients = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])
        return torch.convolution(x, weight, None, *geometry), *gradients[:2]

    return function


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def kernels_of(record):
    return stepwell.parse(record.text["loop"]).find(Kernel)


CASES = {
    "depthwise": ((5, 72, 9, 10), (72, 1, 3, 3), (5, 72, 9, 10), 1, 1, channels_last, torch.bfloat16),
    "strided": ((3, 6, 21, 19), (6, 1, 3, 3), (3, 6, 11, 10), 2, 1, torch.clone, torch.float32),
    "dilated": ((2, 8, 15, 12), (16, 1, 3, 3), (2, 16, 13, 10), 1, 2, channels_last, torch.float32),
    "grouped": ((4, 16, 12, 12), (16, 4, 3, 3), (4, 16, 12, 12), 1, 1, channels_last, torch.float16),
    "sequence": ((2, 8, 301), (8, 1, 5), (2, 8, 301), 1, 1, torch.clone, torch.float16),
}


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(("case", "dynamic"), [*((case, False) for case in CASES), ("sequence", True)])
def test_each_direction_is_right_and_the_filters_gradient_is_split(case, dynamic, target):
    *shapes, stride, dilation, arranged, dtype = CASES[case]
    function = in_all_directions(stride, dilation, shapes[0][1] // shapes[1][1])
    operands = list(map(arranged, halves(*shapes, dtype=dtype)))
    for operand in operands[1:2]:
        torch._dynamo.mark_static(operand)
    record = run_and_check(function, operands, target, dynamic=dynamic)
    kernels = kernels_of(record)
    assert sum(1 for kernel in kernels if kernel.schedule.lanes) >= 3
    assert not any(kernel.schedule.rows for kernel in kernels)
    assert record.launches >= 4


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_neighbouring_windows_share_loads_and_a_repacked_filter(target, monkeypatch):
    monkeypatch.setattr(windows, "WORTH_REPACKING", 0)
    monkeypatch.setattr(
        choose, "gpu_candidates", lambda shape, gpu: gpu_candidates(shape, replace(gpu, multiprocessors=1))
    )
    operands = map(channels_last, halves((2, 64, 13, 13), (64, 1, 3, 3)))
    record = run_and_check(lambda x, weight: F.conv2d(x, weight, padding=1, groups=64), operands, target)
    _, kernel = kernels_of(record)
    assert all(
        load.buffer.tensor.strides[load.buffer.shape.index(64)] == 1 for load in kernel.body.find(Load)
    )
    ptx = record.code["ptx"][-1]
    assert 3 * ptx.count("ld.global") < ptx.count("fma.rn.f32")
