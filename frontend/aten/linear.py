"""Matrix products and convolutions. A bias joins the wide result, so the whole op rounds once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

from stepwell.dialects.core.index import Index, ceil_div
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape
from stepwell.dialects.graph.algebra import Convolution
from stepwell.dialects.graph.movement import Slice
from stepwell.frontend.aten.builder import Number, OpBuilder, static
from stepwell.frontend.aten.table import lowers

T = TypeVar("T")


@lowers("mm", "bmm", "mv", "dot", "vdot")
def product(b: OpBuilder, left: Value, right: Value) -> Value:
    if left.shape[-1] == 0:
        return b.full(0, b.dtype.widened)
    if right.rank == 1:
        left, right = b.reshape(left, (1, *left.shape)[-2:]), b.unsqueeze(right, 1)
    return b.reshape(b.matmul(left, right), b.shape)


@lowers("addmm", "baddbmm", "addmv")
def add_product(
    b: OpBuilder, bias: Value, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value:
    """With `beta=0` the bias is ignored, even where it is NaN."""
    scaled = b.scaled(product(b, left, right), alpha)
    return scaled if beta == 0 else b.add(scaled, b.scaled(b.cast(bias, scaled.dtype), beta))


@lowers("addbmm")
def add_summed_products(
    b: OpBuilder, bias: Value, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value:
    batch, rows, k = left.shape
    left, right = (
        b.reshape(b.swap(left, 0, 1), (rows, batch * k)),
        b.reshape(right, (batch * k, b.shape[1])),
    )
    return add_product(b, bias, left, right, beta=beta, alpha=alpha)


def _with(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


@dataclass(frozen=True)
class _Window:
    """The geometry of a convolution. It relates three tensors, and gives any one from the other two."""

    stride: tuple[int, ...]
    padding: tuple[Index, ...]
    dilation: tuple[int, ...]
    groups: Index
    bias: Value | None = None

    @classmethod
    def of(
        cls,
        x: Value,
        stride: Sequence[Index],
        padding: Sequence[Index],
        dilation: Sequence[Index],
        groups: Index,
    ) -> "_Window":
        """One number may stand for all dimensions."""
        stride, padding, dilation = (tuple(n) * ((x.rank - 2) // len(n)) for n in (stride, padding, dilation))
        return cls(static(*stride), padding, static(*dilation), groups)

    def output(self, b: OpBuilder, x: Value, weight: Value, shape: Shape) -> Value:
        type = x.tensor.with_shape(shape).with_dtype(x.dtype.widened)
        result = b.emit(Convolution(x, weight, self.stride, self.padding, self.dilation, type, self.groups))
        return self._finished(b, result, x.dtype)

    def _finished(self, b: OpBuilder, sums: Value, dtype: DType) -> Value:
        if self.bias:
            sums = b.add(sums, b.along(b.cast(self.bias, sums.dtype), 1, sums.rank))
        return b.cast(sums, dtype)

    def input(self, b: OpBuilder, output: Value, weight: Value, shape: Shape) -> Value:
        """The transposed convolution: spread `output` out by the stride, and slide the mirrored taps."""
        for dim, (stride, dilation) in enumerate(zip(self.stride, self.dilation, strict=True), 2):
            if stride > 1 and dilation == 1 and isinstance(weight.shape[dim], int):
                return self._input_in_phases(b, output, weight, shape, dim)
        for dim, stride in enumerate(self.stride, 2):
            output = b.pad(output, dim, 0, (output.shape[dim] - 1) * stride + 1, stride)
            weight = b.flip(weight, dim)
        filters, channels, *taps = weight.shape
        weight = b.swap(b.reshape(weight, (self.groups, filters // self.groups, channels, *taps)), 1, 2)
        weight = b.reshape(weight, (self.groups * channels, filters // self.groups, *taps))
        padding = tuple(d * (n - 1) - p for d, n, p in zip(self.dilation, taps, self.padding, strict=True))
        return replace(self, stride=(1,) * len(taps), padding=padding).output(b, output, weight, shape)

    def _input_in_phases(self, b: OpBuilder, output: Value, weight: Value, shape: Shape, dim: int) -> Value:
        """Position `stride * q + r` meets only every `stride`th tap, so no zeros need be multiplied.

        Each phase `r` becomes channels of a convolution over `q`. Neighbouring phases share one, if they
        have as many taps and as much padding.
        """
        stride, padding, (filters, channels, *_) = self.stride[dim - 2], self.padding[dim - 2], weight.shape
        # Which taps a phase meets must be known, so a symbolic padding is cut off afterwards.
        skipped, padding = (0, padding) if isinstance(padding, int) else (padding, 0)
        taps, length = static(weight.shape[dim])[0], ceil_div(shape[dim] + skipped, stride)

        def kind(phase: int) -> tuple[int, int]:
            return len(range((phase + padding) % stride, taps, stride)), (phase + padding) // stride

        parts = []
        for (count, cut), run in groupby(range(stride), kind):
            first, *others = ((phase + padding) % stride for phase in run)
            phases = 1 + len(others)
            split = (shape[0], self.groups, phases, channels, *_with(shape, dim, length)[2:])
            merged = (shape[0], phases * shape[1], *split[4:])
            window = replace(
                self, stride=_with(self.stride, dim - 2, 1), padding=_with(self.padding, dim - 2, cut)
            )
            if self.bias:
                each = b.broadcast(b.reshape(self.bias, (self.groups, 1, channels)), split[1:4])
                window = replace(window, bias=b.reshape(each, merged[1:2]))
            if count:
                picked = b.move_dim(b.emit(Slice(weight, dim, first, (phases, count), (1, stride))), dim, 1)
                picked = b.reshape(picked, (filters, phases * channels, *picked.shape[3:]))
                part = window.input(b, output, picked, merged)
            else:
                part = window._finished(b, b.full(0, output.dtype.widened, merged), output.dtype)
            parts.append(b.reshape(part, split))
        woven = b.reshape(b.move_dim(b.concat(parts, 2), 2, dim + 2), _with(shape, dim, length * stride))
        return b.slice(woven, dim, skipped, shape[dim])

    def weight(self, b: OpBuilder, x: Value, output: Value, shape: Shape) -> Value:
        """`output` slides over `x`. Batch and channels trade places, and so do stride and dilation."""
        batch, _, *extent = x.shape
        filters, channels, *taps = shape
        x = b.swap(b.reshape(x, (batch, self.groups, channels, *extent)), 0, 2)
        x = b.reshape(x, (channels, self.groups * batch, *extent))
        window = _Window(self.dilation, self.padding, self.stride, self.groups)
        return b.swap(window.output(b, x, b.swap(output, 0, 1), (channels, filters, *taps)), 0, 1)


@lowers("convolution")
def convolution(
    b: OpBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    transposed: bool,
    *,
    groups: Index,
) -> Value:
    window = replace(_Window.of(x, stride, padding, dilation, groups), bias=bias)
    return (window.input if transposed else window.output)(b, x, weight, b.shape)


@lowers("convolution_backward")
def convolution_backward(
    b: OpBuilder,
    grad: Value,
    x: Value,
    weight: Value,
    *,
    stride: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    transposed: bool,
    groups: Index,
) -> tuple[Value, Value, Value]:
    if 0 in grad.shape:  # Eager gives an input without channels an output without any, whatever the weight.
        zero = b.full(0, grad.dtype)
        return zero, zero, zero
    window = _Window.of(x, stride, padding, dilation, groups)
    return (
        (window.output if transposed else window.input)(b, grad, weight, x.shape),
        window.weight(b, *((grad, x) if transposed else (x, grad)), weight.shape),
        b.reshape(b.sum(grad, [0, *range(2, x.rank)]), grad.shape[1:2]),
    )
