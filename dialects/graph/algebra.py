"""Graph ops that combine many elements into each result.

Their references compute floats with more digits and round once.
"""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import NUMPY, Array, with_more_digits
from stepwell.dialects.core.index import Index, ceil_div, is_multiple
from stepwell.dialects.core.ir import Value, op
from stepwell.dialects.core.types import BYTES, DType, Shape, Tensor
from stepwell.dialects.graph.ops import Sizes, TensorOp, concrete
from stepwell.dialects.scalar.functions import FLOATS, Combiner

SPAN_BLOCK = 128
"""The side of the blocks in which attention's mask is summarised."""


def _exact(array: Array, value: Value) -> Array:
    return with_more_digits(array, value.dtype)


def _collapsed(x: Value, dims: tuple[int, ...]) -> Tensor:
    return x.tensor.with_shape([1 if dim in dims else size for dim, size in enumerate(x.shape)])


@op("graph.reduce", "$combiner $x")
class Reduce(TensorOp):
    """Combines along `dims`, which stay with size 1."""

    combiner: Combiner
    x: Value
    dims: tuple[int, ...]

    def infer(self) -> Tensor:
        self.require_dims(self.dims, self.x.rank)
        self.require(not self.x.dtype.is_narrow, "takes narrow floats only once widened")
        return _collapsed(self.x, self.dims)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x, identity = _exact(operands[0], self.x), self.combiner.identity(self.x.dtype)
        return self.combiner.ufunc.reduce(x, self.dims, x.dtype, keepdims=True, initial=identity)


@op("graph.scan", "$combiner $x")
class Scan(TensorOp):
    """Each element combined with all before it along `dim`."""

    combiner: Combiner
    x: Value
    dim: int

    def infer(self) -> Tensor:
        self.require_dims([self.dim], self.x.rank)
        self.require(not self.x.dtype.is_narrow, "takes narrow floats only once widened")
        return self.x.tensor.with_shape(self.x.shape)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x = _exact(operands[0], self.x)
        return self.combiner.scan(x, self.dim)


@op("graph.moments")
class Moments(TensorOp):
    """The mean along `dims`, and the mean squared distance from it. The dimensions stay with size 1."""

    x: Value
    dims: tuple[int, ...]

    def infer(self) -> tuple[Tensor, Tensor]:
        self.require_dims(self.dims, self.x.rank)
        self.require(self.x.dtype in FLOATS, "takes f32 or f64")
        return _collapsed(self.x, self.dims), _collapsed(self.x, self.dims)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x = _exact(operands[0], self.x)
        count = np.prod([x.shape[dim] for dim in self.dims])
        mean = x.sum(self.dims, keepdims=True) / count
        # Add back that sum's rounding error, or a constant row would seem to have a variance.
        mean = mean + np.nan_to_num((x - mean).sum(self.dims, keepdims=True) / count, posinf=0, neginf=0)
        return mean, np.square(x - mean).sum(self.dims, keepdims=True) / count


@op("graph.softmax")
class Softmax(TensorOp):
    """A row that is all -inf gives NaN, or zeros if `empty_rows_are_zero`."""

    x: Value
    dim: int
    empty_rows_are_zero: bool = False

    def infer(self) -> Tensor:
        self.require_dims([self.dim], self.x.rank)
        self.require(self.x.dtype in FLOATS, "takes f32 or f64")
        return self.x.tensor.with_shape(self.x.shape)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        return _softmax(_exact(operands[0], self.x), self.dim, self.empty_rows_are_zero)[0]


@op("graph.softmax_statistics")
class SoftmaxStatistics(TensorOp):
    """Two numbers for each row along `dim`, which keeps size 1. Its log-softmax is `x - peak - log_mass`.

    The results are `log_mass` and `peak`. The peak is at least the lowest finite number.
    """

    x: Value
    dim: int

    def infer(self) -> tuple[Tensor, Tensor]:
        self.require_dims([self.dim], self.x.rank)
        self.require(self.x.dtype in FLOATS, "takes f32 or f64")
        return _collapsed(self.x, (self.dim,)), _collapsed(self.x, (self.dim,))

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x = _exact(operands[0], self.x)
        peak = x.max(self.dim, keepdims=True, initial=np.finfo(operands[0].dtype).min)
        return np.log(np.exp(x - peak).sum(self.dim, keepdims=True)), peak


def _softmax(x: Array, dim: int, empty_rows_are_zero: bool) -> tuple[Array, Array, Array]:
    peak = x.max(dim, keepdims=True, initial=np.finfo(x.dtype).min)
    weights = np.exp(x - peak)
    mass = weights.sum(dim, keepdims=True)
    if empty_rows_are_zero:
        peak, mass = np.where(mass == 0, 0, peak), np.where(mass == 0, 1, mass)
    return weights / mass, np.log(mass), peak


@op("")
class MatrixProduct(TensorOp):
    """An op over `[..., m, k] @ [..., k, n]`, with equal leading sizes."""

    a: Value
    b: Value

    def product_type(self) -> Tensor:
        a, b = self.a.shape, self.b.shape
        self.require(
            len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2], f"cannot multiply {a} by {b}"
        )
        self.require(self.a.dtype is self.b.dtype, "its operands differ in dtype")
        return self.a.tensor.with_shape((*a[:-1], b[-1])).with_dtype(self.a.dtype.widened)


@op("graph.matmul")
class Matmul(MatrixProduct):
    """`[..., m, k] @ [..., k, n]`, with equal leading sizes. 16-bit floats give float32."""

    tf32: bool = False
    """Whether float32 operands may be rounded to TF32."""

    def infer(self) -> Tensor:
        return self.product_type()

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        return _exact(operands[0], self.a) @ _exact(operands[1], self.b)


@op("graph.byte_matmul")
class ByteMatmul(MatrixProduct):
    """A product of int8, which gives i32, or of float8, which gives float32.

    The tensor cores add products of float8 with 14 bits or so. If `precise`, only short runs are added so.
    """

    precise: bool = False

    def infer(self) -> Tensor:
        type, dtype = self.product_type(), self.a.dtype
        self.require(dtype in BYTES, "takes int8 or float8")
        return type if dtype.is_float else type.with_dtype(DType.I32)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        a, b = (x.astype(np.float64) for x in operands)
        return a @ b if self.a.dtype.is_float else (a @ b).astype(np.int64)


@op("graph.block_matmul", "$a, $b to $dtype", "scales $scales")
class BlockMatmul(MatrixProduct):
    """A product that is summed one `block` of K at a time. Each block's sum is cast to `dtype`, multiplied
    by its `scales`, which are `[..., blocks, m, n]`, and added to the others.

    Short sums of small whole numbers are exact in float32, so this also multiplies integers as floats.
    A block of float8 may be summed as `graph.byte_matmul` does.
    """

    block: int
    dtype: DType
    scales: Value | None = None

    def infer(self) -> Tensor:
        type = self.product_type().with_dtype(self.dtype)
        self.require(self.block > 0 and not self.dtype.is_narrow, "needs a positive block and a wide dtype")
        shape = (*type.shape[:-2], ceil_div(self.a.shape[-1], self.block), *type.shape[-2:])
        fits = self.scales is None or (self.scales.dtype, self.scales.shape) == (self.dtype, shape)
        self.require(fits, f"needs scales of {type.with_shape(shape)}")
        return type

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        a, b = _exact(operands[0], self.a), _exact(operands[1], self.b)
        total = _exact(np.zeros(concrete(self.result.shape, sizes), NUMPY[self.dtype]), self.result)
        for n, start in enumerate(range(0, a.shape[-1], self.block)):
            part = a[..., start : start + self.block] @ b[..., start : start + self.block, :]
            total += part.astype(total.dtype) * (operands[2][..., n, :, :] if self.scales else 1)
        return total


@op("graph.span_matmul", "$a, $b", "from $start", "until $stop")
class SpanMatmul(MatrixProduct):
    """Each product of the batch sums only the `k` for which `start <= k // granule < stop`.

    `start` and `stop` are i64 with the leading sizes, and are not negative.
    """

    stop: Value
    granule: int
    start: Value | None = None

    def infer(self) -> Tensor:
        for end in filter(None, (self.start, self.stop)):
            self.require(
                (end.dtype, end.shape) == (DType.I64, self.a.shape[:-2]), "needs an i64 for each product"
            )
        self.require(self.granule > 0, "its granule must be positive")
        return self.product_type()

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        a, b, stop, *start = operands
        place = np.arange(a.shape[-1]) // self.granule
        taken = (place < stop[..., None]) & (place >= (start[0][..., None] if start else 0))
        return np.where(taken[..., None, :], _exact(a, self.a), 0) @ np.where(
            taken[..., None], _exact(b, self.b), 0
        )


@op("graph.convolution")
class Convolution(TensorOp):
    """`x[batch, channels, ...]` with `weight[filters, channels / groups, ...]`. 16-bit floats give float32.

    Output position `o` and tap `t` read `x` at `stride*o + dilation*t - padding`, and zero outside it.
    The result's type says how many positions there are.
    """

    x: Value
    weight: Value
    stride: tuple[int, ...]
    padding: tuple[Index, ...]
    dilation: tuple[int, ...]
    type: Tensor
    groups: Index = 1
    tf32: bool = False
    """Whether float32 operands may be rounded to TF32."""

    def infer(self) -> Tensor:
        spatial = {self.x.rank - 2, self.weight.rank - 2, len(self.type.shape) - 2}
        self.require(
            len(spatial | {len(self.stride), len(self.padding), len(self.dilation)}) == 1, "ranks differ"
        )
        self.require(self.x.dtype is self.weight.dtype, "its operands differ in dtype")
        shape = (self.x.shape[0], self.weight.shape[0], *self.type.shape[2:])
        return self.x.tensor.with_shape(shape).with_dtype(self.x.dtype.widened)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x, weight = _exact(operands[0], self.x), _exact(operands[1], self.weight)
        (groups,), shape = concrete([self.groups], sizes), concrete(self.type.shape, sizes)
        x = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * (x.ndim - 2))  # the zero that reads outside get
        result = np.zeros((shape[0], groups, shape[1] // groups, int(np.prod(shape[2:]))), x.dtype)
        for taps in np.ndindex(weight.shape[2:]):
            window = x
            geometry = zip(taps, self.stride, concrete(self.padding, sizes), self.dilation, strict=True)
            for dim, (tap, stride, padding, dilation) in enumerate(geometry, 2):
                positions = stride * np.arange(shape[dim]) + dilation * tap - padding
                window = window.take(
                    np.where((positions >= 0) & (positions < x.shape[dim]), positions, -1), dim
                )
            filters = weight[:, :, *taps].reshape(groups, result.shape[2], weight.shape[1])
            result += filters @ window.reshape(shape[0], groups, weight.shape[1], result.shape[3])
        return result.reshape(shape)


@op("")
class Scored(TensorOp):
    """An op over the scores `query @ key^T * scale + bias`.

    The operands are `[..., rows, d]`, `[..., keys, d]` and `[..., keys, e]`, with equal leading sizes.
    `bias`, `mask` and `kept` are `[..., rows, keys]`. Scores, `scale`, `bias` and the results have the
    widened dtype. A row sees the keys where `mask` holds, and if `causal` none past its own position.
    `similarity`, if given, stands in for `query @ key^T`, and is a pointwise function of that.
    `start` and `stop` change no result. For each block of the result's rows, they promise that the mask fails
    outside those blocks of the side that is summed over.
    `kept` is the dropout mask: where it fails, a weight counts in its row's softmax and is then dropped.
    """

    query: Value
    key: Value
    value: Value
    scale: Value
    bias: Value | None = None
    mask: Value | None = None
    causal: bool = False
    kept: Value | None = field(default=None, kw_only=True)
    similarity: Value | None = field(default=None, kw_only=True)
    start: Value | None = field(default=None, kw_only=True)
    stop: Value | None = field(default=None, kw_only=True)

    @property
    def pointwise_operands(self) -> list[Value]:
        """Those that are functions of `query @ key^T`."""
        return [self.similarity] if self.similarity else []

    @property
    def sums_rows(self) -> bool:
        """Whether its result has a row for each key."""
        return False

    @property
    def span_shape(self) -> Shape:
        own = self.key if self.sums_rows else self.query
        return (*own.shape[:-2], ceil_div(own.shape[-2], SPAN_BLOCK))

    def scores_type(self) -> Tensor:
        q, k, v, dtype = self.query.shape, self.key.shape, self.value.shape, self.query.dtype
        fits = len(q) == len(k) >= 2 and q[:-2] == k[:-2] and q[-1] == k[-1] and k[:-1] == v[:-1]
        self.require(fits, f"the shapes {q}, {k} and {v} do not fit")
        self.require(dtype.is_float and dtype is self.key.dtype is self.value.dtype, "needs one float dtype")
        scores = self.query.tensor.with_dtype(dtype.widened).with_shape((*q[:-1], k[-2]))
        self.require_type(self.scale, scores.dtype, ())
        for operand in (self.bias, *self.pointwise_operands):
            self.require_type(operand, scores.dtype, scores.shape)
        self.require_type(self.mask, DType.BOOL, scores.shape)
        self.require_type(self.kept, DType.BOOL, scores.shape)
        for end in (self.start, self.stop):
            self.require_type(end, DType.I64, self.span_shape)
        return scores

    def require_type(self, operand: Value | None, *wanted: object) -> None:
        self.require(operand is None or (operand.dtype, operand.shape) == wanted, f"needs {wanted}")

    def exact(self, operands: Sequence[Array]) -> dict[Value, Array]:
        return {x: _exact(array, x) for x, array in zip(self.operands, operands, strict=True)}

    def scores(self, held: dict[Value, Array]) -> Array:
        raw = held[self.similarity] if self.similarity else held[self.query] @ held[self.key].swapaxes(-1, -2)
        scores: Array = raw * held[self.scale]
        if self.bias:
            scores = scores + held[self.bias]
        if self.mask:
            scores = np.where(held[self.mask], scores, -np.inf)
        if self.causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool), scores, -np.inf)
        return scores

    def after_dropout(self, x: Array, held: dict[Value, Array]) -> Array:
        return np.where(held[self.kept], x, 0) if self.kept else x


_SCORED = (
    "$query, $key, $value scale $scale",
    "bias $bias",
    "mask $mask",
    "kept $kept",
    "similarity $similarity",
    "from $start",
    "until $stop",
)


@op("graph.attention", *_SCORED)
class Attention(Scored):
    """`softmax(scores) @ value`, and the log of each row's softmax denominator.

    With `gives_peak` that log-sum-exp comes as two terms, `log_mass` and the row's highest score, because
    adding them could round the first away. A row that sees no key gives NaN, or zeros if
    `empty_rows_are_zero`.
    A `bias_from_mask` has a finite stand-in for -inf, and may become the mask again if every row sees a key.
    """

    empty_rows_are_zero: bool = False
    gives_peak: bool = False
    bias_from_mask: bool = False

    def infer(self) -> list[Tensor]:
        scores = self.scores_type()
        rows = scores.with_shape(scores.shape[:-1])
        output = scores.with_shape((*rows.shape, self.value.shape[-1]))
        return [output, rows, rows] if self.gives_peak else [output, rows]

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        held = self.exact(operands)
        weights, log_mass, peak = _softmax(self.scores(held), -1, self.empty_rows_are_zero)
        rounded = peak.astype(NUMPY[self.scale.dtype])
        lost = np.where(np.isfinite(rounded), peak - rounded, 0)  # A kernel's peak is one of its own scores.
        statistics = (log_mass + lost, rounded) if self.gives_peak else (log_mass + peak,)
        return self.after_dropout(weights, held) @ held[self.value], *(x[..., 0] for x in statistics)


@op("graph.attention_gradient", *_SCORED, "grad $grad rows $peak, $log_mass, $expected", "slope $slope")
class AttentionGradient(Scored):
    """The gradient `of` attention's "query", "key", "value" or "bias", given the `grad` of its result.

    The weights are computed again, as `exp(score - peak - log_mass)`. `expected` is each row of `grad`
    times the same row of the result. The gradient of a "shift" is that of the bias, summed along each row.
    `slope` is the derivative of `similarity`. It does not count where a weight is zero.

    With `peak_is_highest`, a `log_mass` of 0 shows that one key has all of the row's weight. That key's
    score then gets no gradient, where its two terms would cancel only to within rounding.

    A gradient of keys or values is summed over each run of `summed_heads` along the last leading dimension.
    `unordered` allows its terms to be added in an order that changes from run to run.
    """

    grad: Value = field(kw_only=True)
    peak: Value = field(kw_only=True)
    log_mass: Value = field(kw_only=True)
    expected: Value = field(kw_only=True)
    of: str = field(kw_only=True)
    peak_is_highest: bool = False
    slope: Value | None = field(default=None, kw_only=True)
    summed_heads: int = field(default=1, kw_only=True)
    unordered: bool = field(default=False, kw_only=True)

    @property
    def pointwise_operands(self) -> list[Value]:
        return [x for x in (self.similarity, self.slope) if x]

    @property
    def sums_rows(self) -> bool:
        return self.of in ("key", "value")

    def infer(self) -> Tensor:
        scores = self.scores_type()
        shapes = {name: getattr(self, name).shape for name in ("query", "key", "value")}
        shapes |= {"bias": scores.shape, "shift": scores.shape[:-1]}
        self.require(self.of in shapes, "is of the query, key, value, bias or shift")
        self.require_type(self.grad, self.query.dtype, (*scores.shape[:-1], self.value.shape[-1]))
        for statistic in (self.peak, self.log_mass, self.expected):
            self.require_type(statistic, scores.dtype, scores.shape[:-1])
        if self.summed_heads == 1:
            return scores.with_shape(shapes[self.of])
        self.require(self.sums_rows and scores.shape[2:] and not self.stop, "cannot sum heads")
        *batch, heads, keys, width = shapes[self.of]
        self.require(is_multiple(heads, self.summed_heads), "sums whole runs of heads")
        return scores.with_shape((*batch, heads // self.summed_heads, keys, width))

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        x, run = self._of_each_head(self.exact(operands)), self.summed_heads
        return x if run == 1 else sum(x[..., n::run, :, :] for n in range(run))

    def _of_each_head(self, held: dict[Value, Array]) -> Any:
        peak, log_mass, expected = (held[x][..., None] for x in (self.peak, self.log_mass, self.expected))
        weights = np.exp(self.scores(held) - peak - log_mass)
        if self.of == "value":
            return self.after_dropout(weights, held).swapaxes(-1, -2) @ held[self.grad]
        of_weights = self.after_dropout(held[self.grad] @ held[self.value].swapaxes(-1, -2), held)
        if self.peak_is_highest:
            weights = np.where((log_mass == 0) & (weights > 0.5), 0, weights)
        # Rounded as `expected` is, or the two would not cancel where one key has most of the weight.
        of_scores = weights * (of_weights.astype(NUMPY[self.expected.dtype]) - expected)
        if self.of == "bias":
            return of_scores
        if self.of == "shift":
            return of_scores.sum(-1)
        if self.slope:
            of_scores = of_scores * np.where(weights == 0, 0, held[self.slope])
        if self.of == "query":
            return of_scores @ held[self.key] * held[self.scale]
        return of_scores.swapaxes(-1, -2) @ held[self.query] * held[self.scale]
