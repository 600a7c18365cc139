"""Reductions, scans and softmax."""

import math
from collections.abc import Sequence

from stepwell.dialects.core.index import Index, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Moments, Scan, Softmax, SoftmaxStatistics
from stepwell.dialects.scalar.functions import Combiner
from stepwell.frontend.aten.builder import Number, OpBuilder, Unsupported, dim_of
from stepwell.frontend.aten.indexing import by_slice
from stepwell.frontend.aten.table import lowers

Dims = int | Sequence[int] | None
FLOAT16_OVERFLOW = 65520
"""From here on, a number rounds to infinity."""


def _dims(x: Value, dim: Dims) -> list[int]:
    """No dimension given means all of them."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(dim_of(x, d) for d in listed) if x.rank else []


def count(x: Value, dims: Sequence[int]) -> Index:
    return product(x.shape[dim] for dim in dims)


def mean_of(b: OpBuilder, x: Value, dims: Sequence[int]) -> Value:
    return b.div(b.sum(x, dims), count(x, dims))


def moments(b: OpBuilder, x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    x = b.widen(x)
    return b.insert(Moments(x, tuple(dims))).results if dims else (x, b.sub(x, x))


def _reduction(combiner: Combiner, *operators: str) -> None:
    @lowers(*operators)
    def lower(b: OpBuilder, x: Value, *, dim: Dims = None) -> Value:
        return b.reshape(b.reduce(combiner, b.cast(x, b.dtype), _dims(x, dim)), b.shape)


def _quantifier(combiner: Combiner, operator: str) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Value, *, dim: Dims = None) -> Value:
        """Here an empty list of dimensions means none."""
        dims = [] if dim == [] else _dims(x, dim)
        return b.reshape(b.reduce(combiner, b.cast(x, DType.BOOL), dims), b.shape)


def _is_extreme(b: OpBuilder, x: Value, extreme: Value) -> Value:
    """NaN beats every number."""
    return b.apply("or", b.equal(x, extreme), b.is_nan(x)) if x.dtype.is_float else b.equal(x, extreme)


def _extreme_and_position(combiner: Combiner) -> None:
    @lowers(f"{combiner.value}.dim")
    def both(b: OpBuilder, x: Value, dim: int | None) -> tuple[Value, Value]:
        """Among equals, the first wins."""
        if dim is None or not x.rank:
            x, dim = b.reshape(x, (x.tensor.numel,)), 0
        x, dim = b.widen(x), dim_of(x, dim)
        extreme = b.reduce(combiner, x, [dim])
        candidates = b.where(_is_extreme(b, x, extreme), b.positions(x.shape, dim), x.shape[dim])
        return b.reshape(extreme, b.shape), b.reshape(b.reduce(Combiner.MIN, candidates, [dim]), b.shape)

    @lowers(f"arg{combiner.value}")
    def position(b: OpBuilder, x: Value, dim: int | None) -> Value:
        return both(b, x, dim)[1]

    @lowers(f"cum{combiner.value}")
    def running(b: OpBuilder, x: Value, dim: int) -> tuple[Value, Value]:
        """Among equals, the last wins."""
        if not x.rank:
            return x, b.full(0, DType.I64)
        x, dim = b.widen(x), dim_of(x, dim)
        extreme = b.emit(Scan(combiner, x, dim))
        candidates = b.where(_is_extreme(b, x, extreme), b.positions(x.shape, dim), 0)
        return extreme, b.emit(Scan(Combiner.MAX, candidates, dim))


def _scan(combiner: Combiner, operator: str) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Value, dim: int) -> Value:
        return b.emit(Scan(combiner, b.rounded(x, b.dtype), dim_of(x, dim))) if x.rank else x


_reduction(Combiner.ADD, "sum")
_reduction(Combiner.MAX, "amax", "max.default")
_reduction(Combiner.MIN, "amin", "min.default")
_quantifier(Combiner.MAX, "any")
_quantifier(Combiner.MIN, "all")
_extreme_and_position(Combiner.MAX)
_extreme_and_position(Combiner.MIN)
_scan(Combiner.ADD, "cumsum")
_scan(Combiner.MUL, "cumprod")


@lowers("prod")
def prod(b: OpBuilder, x: Value, *, dim: Dims = None) -> Value:
    """Partial products near 1 round the same way again and again, so floats are multiplied in float64."""
    factors = b.cast(b.cast(x, b.dtype), DType.F64 if b.dtype.is_float else b.dtype)
    return b.reshape(b.reduce(Combiner.MUL, factors, _dims(x, dim)), b.shape)


@lowers("mean")
def mean(b: OpBuilder, x: Value, *, dim: Dims = None) -> Value:
    return b.reshape(mean_of(b, b.cast(x, b.dtype), _dims(x, dim)), b.shape)


@lowers("var_mean.correction")
def var_mean(b: OpBuilder, x: Value, dim: Dims, *, correction: Number | None) -> tuple[Value, Value]:
    """On a CPU eager sums float32 in float64, and so rounds only once."""
    dims = _dims(x, dim)
    center, variance = moments(b, b.cast(x, DType.F64) if b.on_cpu and x.dtype is DType.F32 else x, dims)
    if correction != 0:
        n = b.operand(count(x, dims), variance.dtype)
        freedom = b.apply("max", b.sub(n, 1 if correction is None else correction), 0)
        variance = b.mul(variance, b.div(n, freedom))
    return b.reshape(variance, b.shape), b.reshape(center, b.shape)


@lowers("std_mean.correction")
def std_mean(b: OpBuilder, x: Value, dim: Dims, *, correction: Number | None) -> tuple[Value, Value]:
    variance, center = var_mean(b, x, dim, correction=correction)
    return b.apply("sqrt", variance), center


@lowers("var.correction")
def var(b: OpBuilder, x: Value, dim: Dims, *, correction: Number | None) -> Value:
    return var_mean(b, x, dim, correction=correction)[0]


@lowers("std.correction")
def std(b: OpBuilder, x: Value, dim: Dims, *, correction: Number | None) -> Value:
    return std_mean(b, x, dim, correction=correction)[0]


def norm_of(b: OpBuilder, x: Value, order: Number, dims: Sequence[int]) -> Value:
    if not isinstance(order, int | float):
        raise Unsupported("its order is symbolic")
    if order == 2:
        return b.apply("sqrt", b.sum(b.mul(x, x), dims))
    if order == 0:
        return b.sum(b.cast(b.apply("ne", x, 0), x.dtype), dims)
    size = b.apply("abs", x)
    if order in (1, math.inf, -math.inf):
        return b.reduce(
            Combiner.ADD if order == 1 else Combiner.MAX if order == math.inf else Combiner.MIN, size, dims
        )
    return b.apply("pow", b.sum(b.apply("pow", size, order), dims), b.div(1, b.operand(order, x.dtype)))


@lowers("linalg_vector_norm")
def vector_norm(b: OpBuilder, x: Value, order: Number, dim: Dims) -> Value:
    return b.reshape(norm_of(b, b.rounded(x, b.dtype), order, _dims(x, dim)), b.shape)


@lowers("_cdist_forward")
def cdist(b: OpBuilder, x: Value, y: Value, order: float) -> Value:
    gaps = b.sub(b.unsqueeze(b.widen(x), x.rank - 1), b.unsqueeze(b.widen(y), y.rank - 2))
    return b.reshape(norm_of(b, gaps, order, [gaps.rank - 1]), b.shape)


@lowers("_pdist_forward")
def pdist(b: OpBuilder, x: Value, order: float) -> Value:
    """The pairs `i < j` in row-major order. Counted from the end, row `i` starts at a triangular number."""
    rows, (pairs,) = x.shape[0], b.shape
    from_end = b.sub(pairs - 1, b.iota(pairs))
    root = b.apply("sqrt", b.cast(b.add(b.mul(from_end, 8), 1), DType.F64))
    below = b.cast(b.div(b.sub(root, 1), 2), DType.I64)
    first = b.sub(rows - 2, below)
    second = b.sub(rows - 1, b.sub(from_end, b.div(b.mul(below, b.add(below, 1)), 2)))
    gaps = b.sub(*(b.widen(by_slice(b, x, 0, picked).read(x)) for picked in (first, second)))
    return b.reshape(norm_of(b, gaps, order, [1]), b.shape)


def _softmax(b: OpBuilder, x: Value, dim: int, empty_rows_are_zero: bool) -> Value:
    rows = b.reshape(b.rounded(x, b.dtype), x.shape or (1,))
    return b.reshape(b.emit(Softmax(rows, dim_of(x, dim), empty_rows_are_zero)), x.shape)


@lowers("_softmax")
def softmax(b: OpBuilder, x: Value, dim: int) -> Value:
    return _softmax(b, x, dim, empty_rows_are_zero=False)


@lowers("_safe_softmax")
def safe_softmax(b: OpBuilder, x: Value, dim: int) -> Value:
    return _softmax(b, x, dim, empty_rows_are_zero=True)


@lowers("stepwell:softmax_statistics")
def softmax_statistics(b: OpBuilder, x: Value, dim: int) -> tuple[Value, ...]:
    return b.insert(SoftmaxStatistics(b.widen(x), dim)).results


@lowers("_log_softmax")
def log_softmax(b: OpBuilder, x: Value, dim: int) -> Value:
    rows = b.reshape(b.widen(x), x.shape or (1,))
    log_mass, peak = softmax_statistics(b, rows, dim_of(x, dim))
    return b.reshape(b.sub(b.sub(rows, peak), log_mass), x.shape)


@lowers("logsumexp")
def logsumexp(b: OpBuilder, x: Value, dim: Dims) -> Value:
    """Eager rounds the sum to the result's dtype, so in float16 it may overflow before its logarithm."""
    x, dims = b.rounded(x, b.dtype), _dims(x, dim)
    kept = [d for d in range(x.rank) if d not in dims]
    front = [d for d in kept if dims and d < dims[0]]
    back = kept[len(front) :]
    shape = (*(x.shape[d] for d in front), count(x, dims), *(x.shape[d] for d in back))
    log_mass, peak = softmax_statistics(
        b, b.reshape(b.transpose(x, [*front, *dims, *back]), shape), len(front)
    )
    is_infinite = b.equal(peak, math.inf)
    if b.dtype is DType.F16:
        is_infinite = b.apply("or", is_infinite, b.less(math.log(FLOAT16_OVERFLOW), log_mass))
    return b.reshape(b.where(is_infinite, math.inf, b.add(log_mass, peak)), b.shape)
