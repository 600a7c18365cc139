"""Normalisation layers. Each is one standardisation, over its own dimensions, and an affine map."""

from collections.abc import Sequence

from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Shape
from stepwell.frontend.aten.builder import Number, OpBuilder, dim_of
from stepwell.frontend.aten.reductions import count, moments, norm_of
from stepwell.frontend.aten.table import lowers

Results = Sequence[Value]


def _fitted(b: OpBuilder, parameter: Value | None, like: Value, shape: Shape | None = None) -> Value | None:
    """A weight, bias or statistic with the dtype that `like` is computed in."""
    if parameter is None:
        return None
    return b.reshape(b.cast(parameter, like.dtype.widened), parameter.shape if shape is None else shape)


def _inverse_deviation(b: OpBuilder, variance: Value, eps: Number) -> Value:
    return b.apply("rsqrt", b.add(variance, eps))


def _standardized(b: OpBuilder, x: Value, mean: Value, rstd: Value) -> Value:
    return b.mul(b.sub(b.widen(x), mean), rstd)


def _affine(b: OpBuilder, x: Value, weight: Value | None, bias: Value | None, shape: Shape) -> Value:
    for combine, parameter in ((b.mul, weight), (b.add, bias)):
        if fitted := _fitted(b, parameter, x, shape):
            x = combine(x, fitted)
    return x


def _as_results(b: OpBuilder, *values: Value) -> Results:
    """Each value in its result's shape. Eager leaves out gradients and statistics that nobody asked for."""
    shapes = [getattr(type, "shape", (0,)) for type in b.types]
    return [
        b.full(0, value.dtype, shape) if 0 in shape else b.reshape(value, shape)
        for value, shape in zip(values, shapes, strict=False)
    ]


def _gradients(
    b: OpBuilder,
    grad: Value,
    x: Value,
    statistics: tuple[Value, Value],
    weight: Value | None,
    dims: Sequence[int] | None,
    shared: Sequence[int],
) -> Results:
    """For the input, the weight and the bias. The statistics were taken over `dims`, or are constants if
    that is None, and the parameters are the same along the `shared` dimensions."""
    grad, standard = b.widen(grad), _standardized(b, x, *statistics)
    inward = b.mul(grad, weight) if weight else grad
    plain, along, weighted = grad, b.mul(grad, standard), (inward, b.mul(inward, standard))
    # All four sums run over these dimensions, along which the weight is constant. So two sums serve them all.
    if common := [dim for dim in shared if dim in (dims or ())]:
        plain, along = b.sum(plain, common), b.sum(along, common)
        weighted = (b.mul(plain, weight), b.mul(along, weight)) if weight else (plain, along)
    if dims is not None:
        offset, slope = (b.div(b.sum(terms, dims), count(x, dims)) for terms in weighted)
        inward = b.sub(b.sub(inward, offset), b.mul(standard, slope))
    return _as_results(b, b.mul(inward, statistics[1]), b.sum(along, shared), b.sum(plain, shared))


def _statistics(b: OpBuilder, x: Value, mean: Value, rstd: Value, shape: Shape) -> tuple[Value, Value]:
    dtype = x.dtype.widened
    return b.reshape(b.cast(mean, dtype), shape), b.reshape(b.cast(rstd, dtype), shape)


@lowers("native_layer_norm")
def layer_norm(
    b: OpBuilder, x: Value, shape: Sequence[Index], weight: Value | None, bias: Value | None, eps: Number
) -> Results:
    first = x.rank - len(shape)
    mean, variance = moments(b, x, range(first, x.rank))
    rstd = _inverse_deviation(b, variance, eps)
    return _as_results(
        b, _affine(b, _standardized(b, x, mean, rstd), weight, bias, x.shape[first:]), mean, rstd
    )


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: OpBuilder,
    grad: Value,
    x: Value,
    shape: Sequence[Index],
    mean: Value,
    rstd: Value,
    weight: Value | None,
) -> Results:
    first = x.rank - len(shape)
    statistics = _statistics(b, x, mean, rstd, mean.shape)
    return _gradients(b, grad, x, statistics, _fitted(b, weight, x), range(first, x.rank), range(first))


def _grouped(b: OpBuilder, x: Value, groups: Index) -> Value:
    """`[batch, groups, channels of a group, ...]`"""
    return b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@lowers("native_group_norm")
def group_norm(
    b: OpBuilder, x: Value, weight: Value | None, bias: Value | None, *, group: Index, eps: Number
) -> Results:
    x = _grouped(b, x, group)
    mean, variance = moments(b, x, range(2, x.rank))
    rstd = _inverse_deviation(b, variance, eps)
    per_channel = x.shape[1:3] + (1,) * (x.rank - 3)
    return _as_results(b, _affine(b, _standardized(b, x, mean, rstd), weight, bias, per_channel), mean, rstd)


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: OpBuilder, grad: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, *, group: Index
) -> Results:
    x = _grouped(b, x, group)
    statistics = _statistics(b, x, mean, rstd, x.shape[:2] + (1,) * (x.rank - 2))
    weight = _fitted(b, weight, x, x.shape[1:3] + (1,) * (x.rank - 3))
    return _gradients(
        b, b.reshape(grad, x.shape), x, statistics, weight, range(2, x.rank), [0, *range(3, x.rank)]
    )


def _per_channel(x: Value) -> tuple[Shape, list[int]]:
    """The shape of a batch norm's parameters, and the dimensions that share them."""
    return (x.shape[1],) + (1,) * (x.rank - 2), [0, *range(2, x.rank)]


@lowers("native_batch_norm", "_native_batch_norm_legit.no_stats")
@lowers("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training")
def batch_norm(
    b: OpBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    *,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    momentum: Number,
    eps: Number,
) -> Results:
    shape, dims = _per_channel(x)
    running = [fitted for r in (running_mean, running_var) if (fitted := _fitted(b, r, x, shape))]
    mean, variance = moments(b, x, dims) if training else running
    rstd = _inverse_deviation(b, variance, eps)
    if training:
        n = count(x, dims)
        seen = mean, b.div(b.mul(variance, n), n - 1)
        keep = b.sub(1, b.operand(momentum, mean.dtype))
        running = [b.add(b.mul(r, keep), b.mul(s, momentum)) for r, s in zip(running, seen, strict=False)]
    return _as_results(
        b, _affine(b, _standardized(b, x, mean, rstd), weight, bias, shape), mean, rstd, *running
    )


@lowers("stepwell:normalize")
def normalize(
    b: OpBuilder, x: Value, mean: Value, rstd: Value, weight: Value | None, bias: Value | None, kind: str
) -> Value:
    if kind == "group":
        x = _grouped(b, x, mean.shape[1])
        ones = (1,) * (x.rank - 3)
        statistics, parameters = (*x.shape[:2], 1, *ones), (*x.shape[1:3], *ones)
    elif kind == "batch":
        statistics = parameters = _per_channel(x)[0]
    else:
        statistics, parameters = mean.shape, (weight or bias or x).shape
    standard = _standardized(b, x, *_statistics(b, x, mean, rstd, statistics))
    return b.reshape(_affine(b, standard, weight, bias, parameters), b.shape)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    b: OpBuilder,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    training: bool,
    eps: Number,
) -> Results:
    shape, dims = _per_channel(x)
    if not training:
        mean, rstd = running_mean, _inverse_deviation(b, b.widen(running_var), eps)
    statistics = _statistics(b, x, mean, rstd, shape)
    return _gradients(b, grad, x, statistics, _fitted(b, weight, x, shape), dims if training else None, dims)


def _all_but(x: Value, dim: int) -> list[int]:
    return [other for other in range(x.rank) if other != dim_of(x, dim)]


@lowers("_weight_norm_interface")
def weight_norm(b: OpBuilder, direction: Value, gain: Value, dim: int) -> Results:
    direction = b.widen(direction)
    norm = norm_of(b, direction, 2, _all_but(direction, dim))
    return _as_results(b, b.mul(direction, b.div(b.reshape(b.widen(gain), norm.shape), norm)), norm)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    b: OpBuilder, grad: Value, direction: Value, gain: Value, norm: Value, dim: int
) -> Results:
    grad, direction = b.widen(grad), b.widen(direction)
    overlap = b.sum(b.mul(grad, direction), _all_but(direction, dim))
    gain, norm = (b.reshape(b.widen(value), overlap.shape) for value in (gain, norm))
    along = b.div(overlap, norm)
    across = b.sub(grad, b.mul(direction, b.div(along, norm)))
    return _as_results(b, b.mul(across, b.div(gain, norm)), along)
