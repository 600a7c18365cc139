"""Pooling. Windows are views of a padded tensor, so a pool is a reduction."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from stepwell.dialects.core.index import LARGEST_SIZE, Index, ceil_div, is_less, is_multiple, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape
from stepwell.dialects.graph.movement import Slice
from stepwell.dialects.scalar.functions import Combiner
from stepwell.frontend.aten.builder import OpBuilder, static
from stepwell.frontend.aten.indexing import by_element, by_slice
from stepwell.frontend.aten.table import lowers

Sizes = Sequence[Index]
MOST_WINDOWS_SEARCHED = 9
"""Where more windows hold each element, one atomic for each window costs less than looking into them all."""


@dataclass(frozen=True)
class _Sliding:
    """Windows at even steps along one dimension."""

    taps: Index
    stride: Index
    padding: Index
    dilation: Index = 1

    def within(self, size: Index) -> "_Sliding":
        """With `ceil_mode` a window may be far larger than the tensor, as a way to pool all of it."""
        most = ceil_div(size + 2 * self.padding, self.dilation)
        return replace(self, taps=most) if is_less(most, self.taps) else self

    def padded(self, b: OpBuilder, x: Value, dim: int, count: Index, fill: float) -> Value:
        reach = (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        overhang = reach - x.shape[dim]
        if self.padding != 0 or not (isinstance(overhang, int) and overhang <= 0):
            return b.pad(x, dim, self.padding, reach, fill=fill)
        return x

    def windows(self, b: OpBuilder, x: Value, dim: int, count: Index, fill: float) -> Value:
        """`x`, which is padded, with `[count, taps]` in the place of `dim`."""
        return b.emit(Slice(x, dim, 0, (count, self.taps), (self.stride, self.dilation)))

    @property
    def overlap(self) -> Index:
        """The most windows whose span holds one element."""
        return ceil_div((self.taps - 1) * self.dilation + 1, self.stride)

    def holding(self, b: OpBuilder, x: Value, dim: int, size: Index, earlier: int) -> Value:
        """From one value for each window, one for each element: that of the last window that starts at or
        before it, or of an `earlier` one. It is zero where there is no such window."""
        count, before, after = ceil_div(size + self.padding, self.stride), x.shape[:dim], x.shape[dim + 1 :]
        x = b.broadcast(
            b.unsqueeze(b.pad(x, dim, earlier, count), dim + 1), (*before, count, self.stride, *after)
        )
        return b.slice(b.reshape(x, (*before, count * self.stride, *after)), dim, self.padding, size)

    def coverage(self, b: OpBuilder, count: Index, size: Index, with_padding: bool) -> Value:
        """How many elements each window averages. One that overhangs the padding is cut short."""
        margin = self.padding if with_padding else 0
        start = b.sub(b.mul(b.iota(count), self.stride), self.padding)
        return b.sub(b.apply("min", b.add(start, self.taps), size + margin), b.apply("max", start, -margin))


class _Adaptive:
    """Windows that share a dimension as evenly as they can."""

    def windows(self, b: OpBuilder, x: Value, dim: int, count: Index, fill: float) -> Value:
        size = x.shape[dim]
        if is_multiple(size, count):
            return b.reshape(x, (*x.shape[:dim], count, size // count, *x.shape[dim + 1 :]))
        start, end = (b.unsqueeze(limit, 1) for limit in self._limits(b, count, size))
        positions = b.add(start, b.iota(ceil_div(size, count) + 1))
        picked = by_slice(b, x, dim, b.apply("min", positions, size - 1)).read(x)
        return b.where(b.unsqueeze(b.less(positions, end), 2, x.rank - dim - 1), picked, fill)

    def coverage(self, b: OpBuilder, count: Index, size: Index, with_padding: bool) -> Value:
        start, end = self._limits(b, count, size)
        return b.sub(end, start)

    def _limits(self, b: OpBuilder, count: Index, size: Index) -> tuple[Value, Value]:
        scaled = b.mul(b.iota(count), size)
        return b.div(scaled, count), b.div(b.add(scaled, size + count - 1), count)


Geometry = Sequence[_Sliding | _Adaptive]
"""An entry for each of a tensor's last dimensions."""


def _sliding(
    plane: Shape, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[_Sliding]:
    """One number may stand for all dimensions, and the stride is by default the size of the window."""
    given = taps, stride or taps, padding, dilation
    columns = (list(numbers) * (len(plane) // len(numbers)) for numbers in given)
    return [_Sliding(*row).within(size) for size, *row in zip(plane, *columns, strict=True)]


def _windows(b: OpBuilder, x: Value, geometry: Geometry, shape: Shape, fill: float) -> tuple[Value, range]:
    """The elements that each point of `shape` pools, and the dimensions along which they lie."""
    first = x.rank - len(geometry)
    # All padding comes first. If a pad gets a buffer, that should not hold overlapping windows.
    for position, along in enumerate(geometry):
        if isinstance(along, _Sliding):
            x = along.padded(b, x, first + position, shape[position - len(geometry)], fill)
    for position in reversed(range(len(geometry))):
        x = geometry[position].windows(b, x, first + position, shape[position - len(geometry)], fill)
    return x, range(first + 1, x.rank, 2)


def _window_sums(b: OpBuilder, x: Value, geometry: Geometry) -> Value:
    if b.on_cpu and isinstance(geometry[0], _Adaptive):
        # One dimension at a time, so that most of the work moves whole rows and gathers no single elements.
        for dim, along in enumerate(geometry, x.rank - len(geometry)):
            x = b.sum(along.windows(b, b.widen(x), dim, b.shape[dim], 0), [dim + 1], keepdim=False)
        return x
    return b.reshape(b.sum(*_windows(b, x, geometry, b.shape, 0)), b.shape)


def _divisor(
    b: OpBuilder, geometry: Geometry, pooled: Shape, source: Shape, with_padding: bool = False
) -> Value:
    rank = len(geometry)
    counts = (geometry[d].coverage(b, pooled[d - rank], source[d - rank], with_padding) for d in range(rank))
    return b.cast(reduce(b.mul, (b.along(n, d, rank) for d, n in enumerate(counts))), b.dtype.widened)


def _positions(b: OpBuilder, plane: Shape) -> tuple[Value, int]:
    """The position of each element, in 32 bits if those are enough, and a position past them all."""
    size = product(plane)
    dtype, nowhere = (DType.I32, 2**31 - 1) if is_less(size, 2**31 - 1) else (DType.I64, LARGEST_SIZE)
    return b.cast(b.reshape(b.iota(size), plane), dtype), nowhere


def _maxima(b: OpBuilder, x: Value, geometry: Geometry) -> tuple[Value, Value]:
    """Each window's maximum and its position in the plane: the first of equals, or the last NaN."""
    windows, dims = _windows(b, x, geometry, b.shape, Combiner.MAX.identity(x.dtype))
    windows, (positions, nowhere) = b.widen(windows), _positions(b, x.shape[-len(geometry) :])
    positions, _ = _windows(b, positions, geometry, b.shape, nowhere)
    peak = b.reduce(Combiner.MAX, windows, dims)
    ranks = b.where(
        b.is_nan(windows), b.sub(-1, positions), b.where(b.equal(windows, peak), positions, nowhere)
    )
    best = b.reduce(Combiner.MIN, ranks, dims)
    return b.reshape(peak, b.shape), b.reshape(b.where(b.less(best, 0), b.sub(-1, best), best), b.shape)


def _scatter_to_maxima(b: OpBuilder, grad: Value, positions: Value, rank: int) -> Value:
    batch, plane = b.shape[:-rank], product(b.shape[-rank:])
    grad, positions = (b.reshape(x, (*batch, product(x.shape[-rank:]))) for x in (grad, positions))
    zeros = b.full(0, b.dtype, (*batch, plane))
    return b.reshape(by_element(b, zeros, -1, positions).write(zeros, grad, Combiner.ADD), b.shape)


def _gather_to_maxima(b: OpBuilder, grad: Value, positions: Value, geometry: Sequence[_Sliding]) -> Value:
    """Each element adds up the gradients of those windows around it whose maximum it is."""
    own, _ = _positions(b, b.shape[-len(geometry) :])
    shares = []
    for steps in itertools.product(*map(range, static(*(sliding.overlap for sliding in geometry)))):
        share, position = grad, positions
        for dim, (sliding, earlier) in enumerate(
            zip(geometry, steps, strict=True), grad.rank - len(geometry)
        ):
            share, position = (sliding.holding(b, x, dim, b.shape[dim], earlier) for x in (share, position))
        shares.append(b.where(b.equal(b.cast(position, own.dtype), own), b.widen(share), 0))
    return reduce(b.add, shares)


def _declare_pools(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        b: OpBuilder, x: Value, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
    ) -> tuple[Value, Value]:
        return _maxima(b, x, _sliding(x.shape[-rank:], taps, stride, padding, dilation))

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(b: OpBuilder, x: Value) -> tuple[Value, Value]:
        return _maxima(b, x, [_Adaptive()] * rank)

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(
        b: OpBuilder,
        grad: Value,
        *,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        indices: Value,
    ) -> Value:
        geometry = _sliding(b.shape[-rank:], kernel_size, stride, padding, dilation)
        overlap = product(sliding.overlap for sliding in geometry)
        if isinstance(overlap, int) and overlap <= MOST_WINDOWS_SEARCHED:
            return _gather_to_maxima(b, grad, indices, geometry)
        return _scatter_to_maxima(b, grad, indices, rank)

    @lowers(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(b: OpBuilder, grad: Value, *, indices: Value) -> Value:
        return _scatter_to_maxima(b, grad, indices, rank)

    @lowers(f"avg_pool{rank}d")
    def average_pool(
        b: OpBuilder,
        x: Value,
        taps: Sizes,
        stride: Sizes,
        padding: Sizes,
        *,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Value:
        geometry = _sliding(x.shape[-rank:], taps, stride, padding)
        divisor = divisor_override or _divisor(b, geometry, b.shape, x.shape, count_include_pad)
        return b.div(_window_sums(b, x, geometry), divisor)

    @lowers(f"avg_pool{rank}d_backward")
    def average_pool_backward(
        b: OpBuilder,
        grad: Value,
        *,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Value:
        """Spread out by the stride, the windows that cover an element form a window themselves."""
        geometry = _sliding(b.shape[-rank:], kernel_size, stride, padding)
        divisor = divisor_override or _divisor(b, geometry, grad.shape, b.shape, count_include_pad)
        shares = b.div(b.widen(grad), divisor)
        if all(sliding.taps == sliding.stride for sliding in geometry):  # One window holds each element.
            for dim, sliding in enumerate(geometry, grad.rank - rank):
                shares = sliding.holding(b, shares, dim, b.shape[dim], 0)
            return shares
        for dim, sliding in enumerate(geometry, grad.rank - rank):
            shares = b.pad(shares, dim, 0, grad.shape[dim] * sliding.stride, *static(sliding.stride))
        return _window_sums(b, shares, [_Sliding(s.taps, 1, s.taps - 1 - s.padding) for s in geometry])

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(b: OpBuilder, x: Value) -> Value:
        geometry = [_Adaptive()] * rank
        return b.div(_window_sums(b, x, geometry), _divisor(b, geometry, b.shape, x.shape))

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(b: OpBuilder, grad: Value) -> Value:
        """The windows that cover an element are those of pooling the other way round."""
        geometry = [_Adaptive()] * rank
        return _window_sums(b, b.div(b.widen(grad), _divisor(b, geometry, grad.shape, b.shape)), geometry)


_declare_pools(2)
_declare_pools(3)
