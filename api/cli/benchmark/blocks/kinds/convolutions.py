"""Convolutions, pooling and resampling."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import IMAGE_LAYOUTS, Block, Factory, in_layout
from stepwell.cli.benchmark.blocks.kind import BATCH, CHANNELS, SIDE, Limit, Size, kind

_STRIDE = 1, 1, 2
_FILTERS = replace(CHANNELS, choices=(128, 32, 64, 96, 256, 320, 512, 1024))
_MAPS = Limit(1 << 25, 1 << 19)


def _convolution(
    make: Factory,
    shape: tuple[int, ...],
    filters: int,
    window: int,
    stride: int,
    layout: str,
    groups: int = 1,
) -> Block:
    batch, channels, *sides = shape
    convolve, padding = (F.conv1d, F.conv2d, F.conv3d)[len(sides) - 1], (window - 1) // 2
    weight = make.weight(filters, channels // groups, *[window] * len(sides))
    positions = torch.Size([(side + 2 * padding - window) // stride + 1 for side in sides]).numel()
    return Block(
        lambda x, weight: convolve(x, weight, None, stride, padding, 1, groups),
        (in_layout(layout, make.noise(*shape)), in_layout(layout, weight)),
        flops=2 * batch * positions * weight.numel(),
        precision=_precision(make),
    )


def _precision(make: Factory) -> torch.dtype | None:
    """torch lets a float32 convolution on a GPU use TF32, which has the digits of float16."""
    return torch.float16 if make.device == "cuda" and make.dtype == torch.float32 else None


@kind(
    Limit(1 << 33, 1 << 25),
    memory_bound=False,
    batch=BATCH,
    channels=replace(CHANNELS, choices=(128, 3, 32, 64, 96, 256, 320, 512, 1024)),
    filters=_FILTERS,
    side=SIDE,
    window=(3, 3, 1),
    stride=_STRIDE,
    layout=IMAGE_LAYOUTS,
)
def conv(
    make: Factory, batch: int, channels: int, filters: int, side: int, window: int, stride: int, layout: str
) -> Block:
    return _convolution(make, (batch, channels, side, side), filters, window, stride, layout)


@kind(
    _MAPS,
    batch=BATCH,
    channels=CHANNELS,
    side=SIDE,
    window=(3, 3, 5, 7),
    stride=_STRIDE,
    layout=IMAGE_LAYOUTS,
)
def depthwise_conv(
    make: Factory, batch: int, channels: int, side: int, window: int, stride: int, layout: str
) -> Block:
    return _convolution(make, (batch, channels, side, side), channels, window, stride, layout, channels)


@kind(
    _MAPS,
    memory_bound=False,
    batch=BATCH,
    groups=Size((32, 2, 4, 8, 16), ragged=False),
    group_size=Size((4, 8, 16, 24, 32, 64), ragged=False),
    side=SIDE,
    stride=_STRIDE,
    layout=IMAGE_LAYOUTS,
)
def grouped_conv(
    make: Factory, batch: int, groups: int, group_size: int, side: int, stride: int, layout: str
) -> Block:
    channels = groups * group_size
    return _convolution(make, (batch, channels, side, side), channels, 3, stride, layout, groups)


@kind(
    Limit(1 << 33, 1 << 25),
    memory_bound=False,
    length=Size((3000, 256, 1024, 16000), least=8),
    batch=Size((8, 1, 32)),
    channels=_FILTERS,
    filters=_FILTERS,
    window=(3, 5, 7),
    stride=_STRIDE,
    layout=("nchw", "nhwc"),
)
def conv1d(
    make: Factory, length: int, batch: int, channels: int, filters: int, window: int, stride: int, layout: str
) -> Block:
    return _convolution(make, (batch, channels, length), filters, window, stride, layout)


@kind(
    Limit(1 << 30, 1 << 23),
    memory_bound=False,
    frames=Size((16, 4, 8, 32)),
    channels=Size((128, 32, 64, 256), power=2, ragged=False),
    side=SIDE,
    layout=IMAGE_LAYOUTS,
)
def conv3d(make: Factory, frames: int, channels: int, side: int, layout: str) -> Block:
    return _convolution(make, (1, channels, frames, side, side), channels, 3, 1, layout)


@kind(
    Limit(1 << 31, 1 << 23),
    memory_bound=False,
    batch=BATCH,
    channels=_FILTERS,
    filters=_FILTERS,
    side=SIDE,
    layout=IMAGE_LAYOUTS,
)
def transposed_conv(make: Factory, batch: int, channels: int, filters: int, side: int, layout: str) -> Block:
    x, weight = make.noise(batch, channels, side, side), make.weight(channels, filters, 4, 4)
    return Block(
        lambda x, weight: F.conv_transpose2d(x, weight, None, 2, 1),
        (in_layout(layout, x), in_layout(layout, weight)),
        flops=2 * batch * side**2 * weight.numel(),
        precision=_precision(make),
    )


_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.avg_pool2d(x, 2),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 6),
}
_RESAMPLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "reflect": lambda x: F.pad(x, (3, 3, 3, 3), mode="reflect"),
}


@kind(Limit(1 << 26, 1 << 21), batch=BATCH, channels=CHANNELS, side=SIDE, op=(*_POOLS,), layout=IMAGE_LAYOUTS)
def pool(make: Factory, batch: int, channels: int, side: int, op: str, layout: str) -> Block:
    return Block(_POOLS[op], (in_layout(layout, make.noise(batch, channels, side, side)),))


@kind(_MAPS, batch=BATCH, channels=CHANNELS, side=SIDE, op=(*_RESAMPLINGS,), layout=IMAGE_LAYOUTS)
def resample(make: Factory, batch: int, channels: int, side: int, op: str, layout: str) -> Block:
    return Block(_RESAMPLINGS[op], (in_layout(layout, make.noise(batch, channels, side, side)),))
