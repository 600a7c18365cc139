"""The backward pass of a two-dimensional `grid_sample`, as one scatter and one gather.

A sample is a weighted sum of a few pixels, its taps. Their weights are products of a weight along each side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GRID_SAMPLE_BACKWARD = torch.ops.aten.grid_sampler_2d_backward.default

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC = -0.75
"""The parameter of Keys's cubic kernel that torch uses."""


class _Taps(NamedTuple):
    """Along one side of the image. Each field has the shape [batch, taps, samples]."""

    pixels: Tensor
    is_inside: Tensor
    weights: Tensor
    slopes: Tensor
    """The derivatives of the weights by the grid."""


def _padded(x: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """A coordinate as the padding mode maps it, and that map's derivative."""
    slope = torch.ones_like(x)
    if padding == _REFLECTION:
        start, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        distance = (x - start).abs()
        rest, is_mirrored = distance % span, (distance / span).floor() % 2 == 1
        slope = torch.where(is_mirrored != (x < start), -slope, slope)
        x = torch.where(is_mirrored, span - rest, rest) + start
    if padding != _ZEROS:
        x, slope = x.clamp(0, size - 1), slope.masked_fill((x <= 0) | (x >= size - 1), 0)
    return x, slope


def cubic_weights(t: Tensor, is_near: bool) -> Tensor:
    """At the distance `t` from one of the two near taps, or of the two far ones."""
    return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1 if is_near else _CUBIC * (((t - 5) * t + 8) * t - 4)


def _taps(grid: Tensor, size: int, interpolation: int, padding: int, align_corners: bool) -> _Taps:
    length = size - 1 if align_corners else size
    x = ((grid + 1) * length - (0 if align_corners else 1)) / 2
    if interpolation == _BICUBIC:
        steps = torch.arange(-1, 3, device=x.device)[:, None]
        pixels, _ = _padded(x.floor() + steps, size, padding, align_corners)
        t, is_near = (x - x.floor() - steps).abs(), (steps == 0) | (steps == 1)
        weights = torch.where(is_near, cubic_weights(t, True), cubic_weights(t, False))
        near, far = (3 * (_CUBIC + 2) * t - 2 * (_CUBIC + 3)) * t, _CUBIC * ((3 * t - 10) * t + 8)
        slopes = torch.where(is_near, near, far) * torch.where(steps > 0, -1, 1)
    elif interpolation == _NEAREST:
        pixels = _padded(x, size, padding, align_corners)[0].round()
        weights, slopes = torch.ones_like(x), torch.zeros_like(x)
    else:
        x, slope = _padded(x, size, padding, align_corners)
        steps = torch.arange(2, device=x.device)[:, None]
        pixels = x.floor() + steps
        weights = torch.where(steps > 0, x - x.floor(), x.floor() + 1 - x)
        slopes = torch.where(steps > 0, slope, -slope)
    is_inside = (pixels >= 0) & (pixels < size)
    # A tap outside the image adds nothing. It goes to the nearest pixel, so that they do not all hit one.
    nearest = pixels.nan_to_num().clamp(0, size - 1).long()
    return _Taps(nearest, is_inside, weights, slopes * length / 2)


def grid_sample_backward(
    grad: Tensor,
    image: Tensor,
    grid: Tensor,
    interpolation: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    batch, channels, height, width = image.shape
    dtype, modes = torch.promote_types(image.dtype, torch.float32), (interpolation, padding, align_corners)
    across, down = grid.to(dtype).flatten(1, 2)[:, None].unbind(-1)
    # From here on the dimensions are the batch, the channels, the taps down and across, and the samples.
    x = _Taps(*(field[:, None, None] for field in _taps(across, width, *modes)))
    y = _Taps(*(field[:, None, :, None] for field in _taps(down, height, *modes)))
    grad, is_inside = grad.to(dtype).flatten(2)[:, :, None, None], x.is_inside & y.is_inside
    pixels = (y.pixels * width + x.pixels).expand(-1, channels, -1, -1, -1)
    images = torch.arange(batch, device=image.device).view(-1, 1, 1, 1, 1)
    places = images, torch.arange(channels, device=image.device).view(-1, 1, 1, 1), pixels

    grad_image = None
    if wanted[0]:
        terms = torch.where(is_inside, grad * (x.weights * y.weights), 0)
        summed = terms.new_zeros(batch, channels, height * width).index_put(places, terms, accumulate=True)
        grad_image = summed.view(image.shape).to(image.dtype)
    if interpolation == _NEAREST:
        return grad_image, grid.new_zeros(grid.shape)
    by_tap = (image.flatten(2)[places].to(dtype) * grad).sum(1, keepdim=True).masked_fill(~is_inside, 0)
    sides = [(by_tap * slopes).sum((1, 2, 3)) for slopes in (x.slopes * y.weights, x.weights * y.slopes)]
    return grad_image, torch.stack(sides, -1).view(grid.shape).to(grid.dtype)
