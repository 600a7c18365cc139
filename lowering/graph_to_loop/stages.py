"""The stages of the graph ops that combine elements.

Matmul, convolution and attention end here: below, they are sums of products that differ in their indices.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import NUMPY
from stepwell.dialects.core.index import Index, Symbol, ceil_div, minimum, product
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.types import DType, Shape, Tile
from stepwell.dialects.graph.algebra import (
    SPAN_BLOCK,
    Attention,
    AttentionGradient,
    BlockMatmul,
    ByteMatmul,
    Convolution,
    Matmul,
    Moments,
    Reduce,
    Scan,
    Scored,
    Softmax,
    SoftmaxStatistics,
    SpanMatmul,
)
from stepwell.dialects.graph.canonicalize import uniform_constant
from stepwell.dialects.graph.sorting.ops import Sort
from stepwell.dialects.loop.fusion.legality import LONG_ROW
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Cast, Masked, constant_of
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.lowering.graph_to_loop.elements import Body, NestBuilder

LONG_COLUMN = 1024
"""A block takes several neighbouring columns, so it cannot hold long ones as it does a row."""

_LOG2_E = math.log2(math.e)
_EXACT_UP_TO = 2.0**24
"""Float32 holds whole numbers exactly."""

Results = list[tuple[Shape, Value]]
"""For each result of the op: an index that runs over it, and the stage that has the element there."""


@singledispatch
def build_stages(op: Op, nest: NestBuilder) -> Results:
    """Any op that can be computed one element at a time."""
    index = nest.axes(op.result.shape)
    return [(index, nest.map(index, lambda b: b.element(op.result, index)))]


def _rows(index: Shape, dims: Sequence[int]) -> tuple[Shape, list[Index]]:
    """The index with `dims` collapsed, and the axes of those dimensions."""
    return tuple(0 if dim in dims else axis for dim, axis in enumerate(index)), [index[dim] for dim in dims]


@build_stages.register
def _reduce(op: Reduce, nest: NestBuilder) -> Results:
    index = nest.axes(op.x.shape)
    row, over = _rows(index, op.dims)
    return [(row, nest.reduce(op.combiner, row, over, lambda b: b.element(op.x, index)))]


@build_stages.register
def _scan(op: Scan, nest: NestBuilder) -> Results:
    index = nest.axes(op.x.shape)
    row, (along,) = _rows(index, [op.dim])
    if not isinstance(along, Symbol):
        return [(index, nest.reduce(op.combiner, index, [], lambda b: b.element(op.x, index)))]
    wide = DType.F64 if op.x.dtype.is_float else op.x.dtype  # a running float32 sum drifts
    running = nest.stage(
        row, lambda b: b.cast(b.element(op.x, index), wide), scan=along, combiner=op.combiner
    ).result
    return [(index, nest.map(index, lambda b: b.cast(b.read(running), op.x.dtype)))]


@build_stages.register
def _sort(op: Sort, nest: NestBuilder) -> Results:
    index = nest.axes(op.x.shape)
    if not isinstance(index[-1], Symbol):
        return [(index, nest.map(index, lambda b: b.element(op.x, index)))]
    sorting = {"scan": index[-1], "combiner": Combiner.MIN, "sorts": True, "bitonic": op.bitonic}
    return [(index, nest.stage(index[:-1], lambda b: b.element(op.x, index), **sorting).result)]


@build_stages.register
def _moments(op: Moments, nest: NestBuilder) -> Results:
    """The mean of squares minus the squared mean cancels, unless it is summed in a wider type.

    That pays for a row too long to stay in registers, which would otherwise be loaded twice.
    """
    index, dtype = nest.axes(op.x.shape), op.x.dtype
    row, over = _rows(index, op.dims)
    count = product(op.x.shape[dim] for dim in op.dims)

    def average(term: Callable[[Body], Value]) -> Value:
        total = nest.reduce(Combiner.ADD, row, over, term)
        return nest.map(row, lambda b: b.apply("div", b.read(total), b.cast(b.index(count), total.dtype)))

    def squared(b: Body, x: Value) -> Value:
        return b.apply("mul", x, x)

    is_row = all(size == 1 or dim in op.dims for dim, size in enumerate(op.x.shape) if dim > min(op.dims))
    if dtype is DType.F64 or nest.hint(count) <= (LONG_ROW if is_row else LONG_COLUMN):
        mean = average(lambda b: b.element(op.x, index))
        variance = average(lambda b: squared(b, b.apply("sub", b.element(op.x, index), b.read(mean))))
        if (widening := op.x.defined_by(Cast)) and widening.x.dtype.is_half:
            return [(row, mean), (row, variance)]
        # In a nearly constant row the mean's rounding error is as large as the spread, so correct for it.
        lost = average(lambda b: b.apply("sub", b.element(op.x, index), b.read(mean)))

        def true_mean(b: Body) -> Value:
            is_finite = b.apply("eq", b.read(lost), b.read(lost))
            return b.apply("add", b.read(mean), b.apply("select", is_finite, b.read(lost), 0))

        def true_variance(b: Body) -> Value:
            excess = b.apply("min", squared(b, b.read(lost)), float(np.finfo(NUMPY[dtype]).max))
            return b.apply("max", b.apply("sub", b.read(variance), excess), 0)

        return [(row, nest.map(row, true_mean)), (row, nest.map(row, true_variance))]
    wide_mean = average(lambda b: b.cast(b.element(op.x, index), DType.F64))
    mean_square = average(lambda b: squared(b, b.cast(b.element(op.x, index), DType.F64)))

    def spread(b: Body) -> Value:
        difference = b.apply("sub", b.read(mean_square), squared(b, b.read(wide_mean)))
        return b.cast(b.apply("max", difference, 0), dtype)

    return [(row, nest.map(row, lambda b: b.cast(b.read(wide_mean), dtype))), (row, nest.map(row, spread))]


class _SoftmaxStages:
    """The maximum, the weights `exponential((score - maximum) * rate)` and their sum, along `key`."""

    def __init__(
        self,
        nest: NestBuilder,
        row: Shape,
        key: Symbol,
        scores: Value,
        exponential: str,
        rate: float,
        in_one_step: bool = False,
        **points: Any,
    ) -> None:
        def weight(b: Body) -> Value:
            score, peak = b.read(scores), b.read(self.peak)
            if not in_one_step:
                return b.apply(exponential, b.apply("mul", b.apply("sub", score, peak), rate))
            # The highest exponent is now the rounding error of `peak * rate`, which a huge peak would let
            # overflow. Such scores have no digits below 1, so any rate will do, and 1 rounds nothing.
            own = b.apply(
                "select",
                b.apply("lt", b.apply("abs", peak), _EXACT_UP_TO / rate),
                b.constant(rate, peak.dtype),
                1,
            )
            return b.apply(exponential, b.apply("fma", score, own, b.apply("neg", b.apply("mul", peak, own))))

        lowest = float(np.finfo(NUMPY[scores.dtype]).min)
        self.peak = nest.reduce(Combiner.MAX, row, [key], lambda b: b.read(scores), initial=lowest, **points)
        self.weights = nest.map((*row, key), weight)
        self.mass = nest.reduce(Combiner.ADD, row, [key], lambda b: b.read(self.weights), **points)

    def unless_empty(self, b: Body, x: Value, empty_rows_are_zero: bool) -> Value:
        """`x`, or zero if the row has no weight and should give that."""
        return b.apply("select", b.apply("eq", b.read(self.mass), 0), 0, x) if empty_rows_are_zero else x

    def normalised(self, b: Body, x: Value, empty_rows_are_zero: bool) -> Value:
        inverse = b.apply("div", 1, b.read(self.mass))
        return b.apply("mul", b.read(x), self.unless_empty(b, inverse, empty_rows_are_zero))


def _softmax_along(
    x: Value, dim: int, nest: NestBuilder, exponential: str = "exp", rate: float = 1
) -> tuple[Shape, Shape, _SoftmaxStages]:
    """The index of a row, that of an element, and the stages."""
    row, _ = _rows(nest.axes(x.shape), [dim])
    key = nest.axis(x.shape[dim], "k")
    index = (*row[:dim], key, *row[dim + 1 :])
    return (
        row,
        index,
        _SoftmaxStages(nest, row, key, nest.map(index, lambda b: b.element(x, index)), exponential, rate),
    )


@build_stages.register
def _softmax(op: Softmax, nest: NestBuilder) -> Results:
    _, index, softmax = _softmax_along(op.x, op.dim, nest)
    return [
        (index, nest.map(index, lambda b: softmax.normalised(b, softmax.weights, op.empty_rows_are_zero)))
    ]


@build_stages.register
def _softmax_statistics(op: SoftmaxStatistics, nest: NestBuilder) -> Results:
    """The short exponential errs more only for small weights, which the sum does not notice."""
    short = ("exp2_flush", math.log2(math.e)) if op.x.dtype is DType.F32 else ("exp", 1)
    row, _, softmax = _softmax_along(op.x, op.dim, nest, *short)
    return [(row, nest.map(row, lambda b: b.apply("log", b.read(softmax.mass)))), (row, softmax.peak)]


@build_stages.register
def _matmul(op: Matmul, nest: NestBuilder) -> Results:
    index = nest.axes(op.result.shape)
    return [(index, nest.product(op, index, tf32=op.tf32))]


@build_stages.register
def _byte_matmul(op: ByteMatmul, nest: NestBuilder) -> Results:
    index = nest.axes(op.result.shape)
    return [(index, nest.product(op, index, of_bytes=True, precise=op.precise))]


@build_stages.register
def _span_matmul(op: SpanMatmul, nest: NestBuilder) -> Results:
    index, k = nest.axes(op.result.shape), nest.axis(op.a.shape[-1], "k")
    return [(index, nest.product(op, index, [k], **_span(op, nest, index[:-2], k, op.granule)))]


def _span(
    op: SpanMatmul | Scored, nest: NestBuilder, index: Sequence[Index], position: Index, granule: int
) -> dict[str, Any]:
    """The fields of a stage that sums only the op's span."""
    ends = {name: x for name, x in (("start", op.start), ("stop", op.stop)) if x}
    stages = {name: nest.map(index, partial(Body.element, value=x, index=index)) for name, x in ends.items()}
    return {**stages, "position": position, "granule": granule} if ends else {}


@build_stages.register
def _block_matmul(op: BlockMatmul, nest: NestBuilder) -> Results:
    *batch, i, j = index = nest.axes(op.result.shape)
    length = op.a.shape[-1]
    block, step = nest.axes((ceil_div(length, op.block), minimum(length, op.block)), "k")
    k = op.block * block + step
    inside = needed([Bound(k, length)])

    def factor(b: Body, x: Value, at: Shape) -> Value:
        return b.emit(Masked(b.element(x, at, inside), b.constant(0, x.dtype), Tile(x.dtype), inside))

    def term(b: Body) -> Value:
        return b.times(factor(b, op.a, (*batch, i, k)), factor(b, op.b, (*batch, k, j)))

    def scaled(b: Body) -> Value:
        x = b.cast(b.read(partial_sum), op.dtype)
        return b.apply("mul", x, b.element(op.scales, (*batch, block, i, j))) if op.scales else x

    partial_sum = nest.reduce(Combiner.ADD, (*index, block), [step], term, of_bytes=op.a.dtype.bytes == 1)
    return [(index, nest.reduce(Combiner.ADD, index, [block], scaled))]


@build_stages.register
def _convolution(op: Convolution, nest: NestBuilder) -> Results:
    batch, filters, *spatial = op.result.shape
    channels, per_group = op.weight.shape[1], filters // op.groups
    n, group, member, *positions = parallel = nest.axes((batch, op.groups, per_group, *spatial))
    *taps, channel = over = nest.axes((*op.weight.shape[2:], channels), "k")
    geometry = zip(positions, taps, op.stride, op.dilation, op.padding, strict=True)
    pixel_index = [
        stride * position + dilation * tap - padding for position, tap, stride, dilation, padding in geometry
    ]
    inside = needed(map(Bound, pixel_index, op.x.shape[2:]))

    def term(b: Body) -> Value:
        pixel = b.element(op.x, (n, group * channels + channel, *pixel_index), inside)
        padded = b.emit(Masked(pixel, b.constant(0, pixel.dtype), Tile(pixel.dtype), inside))
        return b.times(b.element(op.weight, (group * per_group + member, channel, *taps)), padded)

    return [
        (
            (n, group * per_group + member, *positions),
            nest.reduce(Combiner.ADD, parallel, over, term, tf32=op.tf32),
        )
    ]


def _visible(op: Scored, nest: NestBuilder, batch: Sequence[Index], i: Index, j: Symbol) -> dict[str, Any]:
    """The fields of a stage that leaves out the pairs which are known to be hidden."""
    own, over = (j, i) if op.sums_rows else (i, j)
    span = _span(op, nest, (*batch, own // SPAN_BLOCK), over, SPAN_BLOCK)
    return {"mask": needed([Bound(j, i + 1)]) if op.causal else (), **span}


def _similarities(nest: NestBuilder, pair: Shape, per_row: Value, per_key: Value) -> Value:
    *batch, i, j = pair
    (d,) = nest.axes(per_row.shape[-1:], "k")

    def term(b: Body) -> Value:
        return b.times(b.element(per_row, (*batch, i, d)), b.element(per_key, (*batch, j, d)))

    return nest.reduce(Combiner.ADD, pair, [d], term)


def _scores(
    op: Scored,
    nest: NestBuilder,
    pair: Shape,
    factor: float = 1,
    shift: Callable[[Body], Value] | None = None,
) -> Value:
    """Times the `factor`, and then plus the bias or, where there is none, the `shift`."""

    def score(b: Body) -> Value:
        raw = b.read(similarity) if op.similarity is None else b.element(op.similarity, pair)
        known = uniform_constant(op.scale)
        scale = (
            b.apply("mul", b.element(op.scale, ()), factor)
            if known is None
            else b.constant(known * factor, raw.dtype)
        )
        addend = b.element(op.bias, pair) if op.bias else shift(b) if shift else None
        biased = b.apply("fma", raw, scale, addend) if addend else b.apply("mul", raw, scale)
        return b.apply("select", b.element(op.mask, pair), biased, -math.inf) if op.mask else biased

    if op.similarity is None:
        similarity = _similarities(nest, pair, op.query, op.key)
    return nest.map(pair, score)


def _after_dropout(op: Scored, b: Body, x: Value, pair: Shape) -> Value:
    return b.apply("select", b.element(op.kept, pair), x, 0) if op.kept else x


def _weighted(op: Attention | AttentionGradient, b: Body, weight: Value, x: Value, index: Shape) -> Value:
    """A matrix instruction needs the weight rounded to the dtype of `x`. Without one, it keeps its digits."""
    rounds = b.nest.on_gpu or host_cpu().multiplies(x.dtype, *op.query.shape[-2:], *op.value.shape[-2:])
    return b.times(b.cast(weight, x.dtype) if rounds else weight, b.element(x, index))


@build_stages.register
def _attention(op: Attention, nest: NestBuilder) -> Results:
    *batch, i, e = index = nest.axes(op.results[0].shape)
    row, j = (*batch, i), nest.axis(op.key.shape[-2], "k")
    visible = _visible(op, nest, batch, i, j)
    # Scores in base 2 save a multiplication, but a very negative bias would overflow.
    factor, rate = (1, _LOG2_E) if op.bias or op.gives_peak else (_LOG2_E, 1)
    # With 16 bits, one multiply-add makes a score into an exponent, and a known scale joins its rate.
    in_one_step, scale = op.query.dtype.is_half and not op.gives_peak, uniform_constant(op.scale) or 0
    if in_one_step and not op.bias and 2**-20 < scale < 2**20:
        factor, rate = 1 / scale, scale * _LOG2_E

    def weighted_value(b: Body) -> Value:
        weight = _after_dropout(op, b, b.read(softmax.weights), (*row, j))
        return _weighted(op, b, weight, op.value, (*batch, j, e))

    def peak(b: Body) -> Value:
        return softmax.unless_empty(b, b.apply("mul", b.read(softmax.peak), 1 / factor), zero)

    def log_mass(b: Body) -> Value:
        rest = softmax.unless_empty(b, b.apply("log", b.read(softmax.mass)), zero)
        return rest if op.gives_peak else b.apply("add", peak(b), rest)

    zero = op.empty_rows_are_zero
    scores = _scores(op, nest, (*row, j), factor)
    softmax = _SoftmaxStages(nest, row, j, scores, "exp2_flush", rate, in_one_step and rate != 1, **visible)
    mixed = nest.reduce(Combiner.ADD, index, [j], weighted_value, **visible)
    output = nest.map(index, lambda b: softmax.normalised(b, mixed, zero))
    statistics = (log_mass, peak) if op.gives_peak else (log_mass,)
    return [(index, output), *((row, nest.map(row, each)) for each in statistics)]


@build_stages.register
def _attention_gradient(op: AttentionGradient, nest: NestBuilder) -> Results:
    """Each gradient computes the scores again and sums along one side of them."""
    outer, (member,) = nest.axes(op.result.shape[: op.query.rank - 2]), nest.axes([op.summed_heads], "k")
    batch = (*outer[:-1], *(op.summed_heads * head + member for head in outer[-1:]))
    i, j = nest.axis(op.query.shape[-2], "i"), nest.axis(op.key.shape[-2], "k")
    row, pair = (*batch, i), (*batch, i, j)
    visible = _visible(op, nest, batch, i, j)

    def shift(b: Body) -> Value:
        peak, rest = b.element(op.peak, row), b.element(op.log_mass, row)
        return b.apply("mul", rest if constant_of(peak) == 0 else b.apply("add", peak, rest), -_LOG2_E)

    def weight(b: Body) -> Value:
        if in_one_step:
            return b.apply("exp2_flush", b.read(scores))
        below_peak = b.apply("sub", b.read(scores), b.element(op.peak, row))
        exponent = b.apply("mul", b.apply("sub", below_peak, b.element(op.log_mass, row)), _LOG2_E)
        return b.apply("exp2_flush", exponent)

    def of_score(b: Body) -> Value:
        excess = b.apply("sub", _after_dropout(op, b, b.read(of_weights), pair), b.element(op.expected, row))
        share = weight(b)
        if op.peak_is_highest:
            has_all = b.apply("and", b.apply("eq", b.element(op.log_mass, row), 0), b.apply("lt", 0.5, share))
            share = b.apply("select", has_all, 0, share)
        if op.slope and op.of in ("query", "key"):
            slope = b.apply("select", b.apply("eq", share, 0), 0, b.element(op.slope, pair))
            excess = b.apply("mul", excess, slope)
        return b.apply("mul", share, excess)

    # Where the peak is not kept apart, one multiply-add makes a product into a weight's exponent.
    in_one_step = op.query.dtype.is_half and not (op.bias or op.peak_is_highest or op.similarity)
    scores = _scores(op, nest, pair, _LOG2_E, shift) if in_one_step else _scores(op, nest, pair)
    if op.of == "value":
        terms = nest.map(pair, lambda b: _after_dropout(op, b, weight(b), pair))
    else:
        of_weights = _similarities(nest, pair, op.grad, op.value)
        terms = nest.map(pair, of_score)
    if op.of == "shift":
        return [(row, nest.reduce(Combiner.ADD, row, [j], lambda b: b.read(terms), **visible))]
    if op.of == "bias":
        zero_elsewhere = partial(Masked, type=Tile(terms.dtype), mask=visible["mask"])
        return [
            (
                pair,
                nest.map(pair, lambda b: b.emit(zero_elsewhere(b.read(terms), b.constant(0, terms.dtype)))),
            )
        ]
    own, over, factor = {"query": (i, j, op.key), "key": (j, i, op.query), "value": (j, i, op.grad)}[op.of]
    (column,) = nest.axes(factor.shape[-1:])
    index = (*outer, own, column)

    def term(b: Body) -> Value:
        return _weighted(op, b, b.read(terms), factor, (*batch, over, column))

    total = nest.reduce(Combiner.ADD, index, [member, over], term, unordered=op.unordered, **visible)
    if op.of != "value":
        total = nest.map(index, lambda b: b.apply("mul", b.read(total), b.element(op.scale, ())))
    return [(index, total)]
