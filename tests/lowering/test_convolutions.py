"""Convolutions and their gradients reach the tensor cores by wide copies, whatever the user's layout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import check_gradients
from support.lowered import GPU_TARGETS, TARGETS, device_of, lowered_kernels, run_and_check

from stepwell.dialects.core.index import stride_along
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.loop.ops import Store as LoopStore
from stepwell.dialects.tile.ops import Load
from stepwell.frontend.autograd import saved_tensors


def two_layers(stride, padding, groups=1):
    def function(x, first, second):
        convolve = F.conv1d if x.dim() == 3 else F.conv2d
        inner = convolve(x, first, padding=padding).relu()
        return convolve(inner, second, stride=stride, padding=padding, groups=groups)

    return function


# The function, and the shapes of the image and of both filters.
CASES = {
    "three channels": (two_layers(1, 1), (3, 3, 9, 10), (16, 3, 3, 3), (24, 16, 3, 3)),
    "strided": (two_layers(2, 1), (2, 8, 9, 16), (32, 8, 3, 3), (16, 32, 3, 3)),
    "whole rows": (two_layers(1, 1), (2, 16, 3, 64), (64, 16, 1, 1), (64, 64, 3, 3)),
    "sound": (two_layers(2, 0), (5, 1, 70), (32, 1, 10), (16, 32, 3)),
    "groups": (two_layers(1, 2, groups=2), (3, 4, 40), (32, 4, 1), (32, 16, 5)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, target):
    """Small whole numbers, whose products and sums are exact."""
    function, *shapes = CASES[name]

    def compile(function, **more):
        torch.compiler.reset()
        options = {"target": target, "fallback": "error"}
        return torch.compile(function, backend="stepwell", options=options, **more)

    def make():
        draws = (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.2) for shape in shapes)
        return [x.to(device_of(target), torch.float16) for x in draws]

    check_gradients(compile, function, make, dynamic=name == "sound", rtol=0, atol=0)


@pytest.mark.parametrize("target", ["cpu", GPU_TARGETS[-1]])
@pytest.mark.parametrize("left_to_aten", [(), ("aten.convolution_backward",)])
def test_images_are_saved_channels_last(target, left_to_aten, monkeypatch):
    monkeypatch.setattr(saved_tensors, "MOST_BYTES", 0)
    (function, *shapes), saved = CASES["three channels"], []

    def compile(function, **more):
        torch.compiler.reset()
        options = {"target": target, "fallback_ops": left_to_aten}
        return torch.compile(function, backend="stepwell", options=options, **more)

    def make():
        return [torch.randint(-1, 2, shape).to(device_of(target), torch.float32) for shape in shapes]

    check_gradients(compile, function, make, rtol=0, atol=0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compile(function)(*(x.requires_grad_() for x in make()))
    assert {x.stride() for x in saved if x.shape == (3, 16, 9, 10)} == {(1440, 1, 160, 16)}


def test_rows_of_a_saved_product_are_padded_on_a_gpu(monkeypatch):
    def function(x, w):
        return (x @ w).sin()

    def compile(function, **more):
        torch.compiler.reset()
        return torch.compile(function, backend="stepwell", options={"target": "emulator"}, **more)

    check_gradients(compile, function, lambda: (torch.randn(5, 4), torch.randn(4, 131)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compile(function)(torch.randn(5, 4, requires_grad=True), torch.randn(4, 131))
    assert [x.stride() for x in saved if x.shape == (5, 131)] == [(132, 1)]


@pytest.mark.parametrize("shape", [(20, 64, 28, 28), (6, 128, 64, 64), (7, 256, 999)])
def test_no_operand_is_gathered_or_transposed(shape):
    """Only the function's own input and filters may be copied to another layout."""
    taps = (3,) * (len(shape) - 2)
    x, first, second = (
        torch.empty(size, dtype=torch.float16, requires_grad=True)
        for size in (shape, (shape[1], shape[1], *taps), (shape[1], shape[1], *taps))
    )
    kernels = lowered_kernels(
        lambda *inputs: two_layers(1, 1)(*inputs).float().square().sum(), x, first, second
    )
    products = [kernel for kernel in kernels if kernel.body.find(gpu.Wgmma)]
    assert len(products) == 5  # Both filters have the same kernel for their gradients.
    for kernel in products:
        assert not [write for write in kernel.body.find(gpu.Write) if write.x.defined_by(Load)], kernel.label
    copies = [k for k in kernels if k.label.startswith("map_copy") and k.body.arguments[0].shape == shape]
    assert len(copies) <= 2


@pytest.mark.parametrize(("window", "stride", "padding"), [(3, 2, 1), (4, 2, 1), (1, 2, 0), (5, 3, 4)])
def test_the_phases_of_a_transposed_convolution_store_straight_into_its_result(window, stride, padding):
    def transposed(x, weight, bias):
        return F.conv_transpose2d(x, weight, bias, stride, padding, (2 * padding - window) % stride)

    torch.manual_seed(0)
    shapes = (2, 16, 7, 7), (16, 16, window, window)
    arguments = [torch.randn(shape).half().contiguous(memory_format=torch.channels_last) for shape in shapes]
    record = run_and_check(transposed, [*arguments, torch.randn(16).half()], "emulator")
    assert "host.alloc" not in record.text["loop"].partition("host.alloc")[2]


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_tma_moves_the_tiles_of_padded_images_whose_width_divides_none(target):
    image, filters = (
        torch.randn(shape).half().permute(0, 3, 1, 2) for shape in ((16, 15, 18, 64), (64, 3, 3, 64))
    )
    record = run_and_check(partial(F.conv2d, padding=1), [image, filters], target)
    assert "gpu.wgmma" in record.text["gpu"] and "gpu.copy_async" not in record.text["gpu"]


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
def test_a_large_image_with_channels_first_is_stored_along_its_rows(target):
    x, weight = (torch.empty(shape, dtype=torch.float16) for shape in ((1, 32, 384, 256), (32, 32, 3, 3)))
    *_, kernel = lowered_kernels(partial(F.conv2d, padding=1), x, weight, target=target, level="loop")
    (store,) = kernel.body.find(LoopStore)
    tiled = [axis for axis in store.symbols if kernel.schedule.tile.get(axis.name, 1) > 1]
    assert 1 in [stride_along(store.offset, axis) for axis in tiled]
