"""Convolutions over a few channels, such as a stem's three, on a GPU.

No 16 bytes of such an image belong to one row of the product, so threads would gather it element by element,
for each window anew. Storing a window's innermost taps as further channels lets whole rows be copied.
"""

import math
from dataclasses import dataclass

from stepwell.dialects.core.index import Index, is_multiple, product, round_up
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.algebra import Convolution
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Slice
from stepwell.dialects.graph.ops import Func, Materialize

VECTOR_BYTES = 16
ENOUGH_CHANNELS = 16
"""One step of the tensor cores. Unfolding further would only store more."""
WORTH_UNFOLDING = 1 << 22
"""Gathering so many elements takes several times as long as another launch."""


@dataclass(frozen=True)
class _Window:
    """Along one dimension, tap `t` at position `p` reads `stride*p + dilation*t - padding`."""

    positions: Index
    stride: int
    taps: int
    dilation: int
    padding: Index

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def is_aligned(self, vector: int) -> bool:
        return self.dilation == 1 and all(
            is_multiple(n, vector) for n in (self.taps, self.stride, self.padding)
        )


def unfold_images(func: Func) -> None:
    for op in func.body.find(Convolution):
        if (
            op.groups != 1
            or not (op.x.dtype.is_half or op.tf32)
            or func.hint(op.weight.shape[0]) < ENOUGH_CHANNELS
        ):
            continue
        b, result, filters = GraphBuilder.ahead_of(op), op.result.shape, op.weight.shape
        if windows := _to_unfold(op, 1, result, op.stride, filters, op.dilation, func):
            op.replace_with(_convolve(b, op, windows))
            continue
        # With taps left over, the gradient gains less than the copy costs.
        windows = _to_unfold(op, 0, filters, op.dilation, result, op.stride, func)
        if len(windows) == len(op.stride):
            op.replace_with(_filter_gradient(b, op, windows))


def _to_unfold(
    op: Convolution,
    dim: int,
    positions: tuple[Index, ...],
    strides: tuple[int, ...],
    taps: tuple[Index, ...],
    dilations: tuple[int, ...],
    func: Func,
) -> list[_Window]:
    """The last few windows, if `dim` of the image is its channels. A filter's gradient has them first."""
    channels, vector = op.x.shape[dim], VECTOR_BYTES // op.x.dtype.bytes
    fixed = [n for n in taps[2:] if isinstance(n, int)]
    if not isinstance(channels, int) or channels >= ENOUGH_CHANNELS or channels % vector == 0:
        return []
    rows = func.hint(product((op.x.shape[1 - dim], *positions[2:])))
    if len(fixed) < len(strides) or rows * channels * math.prod(fixed) < WORTH_UNFOLDING:
        return []
    windows = list(map(_Window, positions[2:], strides, fixed, dilations, op.padding))
    if windows[-1].is_aligned(vector) or windows[-1].taps > func.hint(windows[-1].positions):
        return []
    chosen: list[_Window] = []
    while windows and (channels < ENOUGH_CHANNELS or windows[-1].reach <= windows[-1].stride):
        chosen.insert(0, windows.pop())
        channels *= chosen[0].taps
    return chosen


def _as_channels(b: GraphBuilder, x: Value, taps: list[int]) -> Value:
    """Merges the dimensions `taps` and the channels, and pads them to whole vectors."""
    rest = [dim for dim in range(2, x.rank) if dim not in taps]
    channels = product(x.shape[dim] for dim in (*taps, 1))
    x = b.reshape(
        b.transpose(x, [0, *taps, 1, *rest]), (x.shape[0], channels, *(x.shape[dim] for dim in rest))
    )
    return b.pad(x, 1, 0, round_up(channels, VECTOR_BYTES // x.dtype.bytes))


def _unfolded(b: GraphBuilder, image: Value, windows: list[_Window]) -> Value:
    taps = []
    for n, each in enumerate(windows):
        dim = image.rank - len(windows) + n
        image = b.pad(image, dim, each.padding, each.stride * (each.positions - 1) + each.reach)
        image = b.emit(Slice(image, dim, 0, (each.positions, each.taps), (each.stride, each.dilation)))
        taps.append(dim + 1)
    image = _as_channels(b, image, taps)
    last = b.move_dim(image, 1, image.rank - 1)
    return b.move_dim(b.emit(Materialize(last, last.tensor.contiguous())), image.rank - 1, 1)


def _with_single_taps(op: Convolution, count: int, x: Value, weight: Value, type: Tensor) -> Convolution:
    stride, dilation = ((*each[:-count], *[1] * count) for each in (op.stride, op.dilation))
    return Convolution(x, weight, stride, (*op.padding[:-count], *[0] * count), dilation, type, tf32=op.tf32)


def _convolve(b: GraphBuilder, op: Convolution, windows: list[_Window]) -> Value:
    count, rank = len(windows), op.x.rank
    weight = _as_channels(b, op.weight, list(range(rank - count, rank)))
    weight = b.unsqueeze(weight, weight.rank, count)
    return b.emit(_with_single_taps(op, count, _unfolded(b, op.x, windows), weight, op.type))


def _filter_gradient(b: GraphBuilder, op: Convolution, windows: list[_Window]) -> Value:
    count, (channels, filters, *taps) = len(windows), op.result.shape
    image = b.swap(_unfolded(b, b.swap(op.x, 0, 1), windows), 0, 1)
    type = op.type.with_shape((image.shape[0], filters, *[1] * count))
    padded = b.emit(_with_single_taps(op, count, image, op.weight, type))
    found = b.reshape(b.slice(padded, 0, 0, product((*taps, channels))), (*taps, channels, filters))
    return b.transpose(found, [count, count + 1, *range(count)])
