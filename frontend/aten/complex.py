"""Operators on complex tensors, each of which is a pair of real ones.

An operator that only moves or adds elements is lowered as for real tensors, once for each part. The others
have lowerings here, which take and give a `Pair` for each complex tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported, promoted
from stepwell.frontend.aten.linear import product
from stepwell.frontend.aten.table import Lowering

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Pair(NamedTuple):
    real: Value
    imag: Value


AnyOperand = Pair | Operand | complex

TAKING_INDICES = ("index", "index_select", "masked_select", "gather", "index_add", "index_put", "scatter_add")
BY_PART = (
    *("alias", "clone", "copy", "detach", "expand", "lift_fresh_copy", "view", "_unsafe_view", "squeeze"),
    *("unsqueeze", "permute", "transpose", "t", "flip", "slice", "select", "split", "split_with_sizes"),
    *("unbind", "diagonal", "repeat", "cat", "slice_scatter", "select_scatter", "slice_backward"),
    *("select_backward", "tril", "triu", "neg", "sum", "mean", "cumsum", "zeros", "zeros_like", "new_zeros"),
    *("empty", "empty_like", "new_empty", *TAKING_INDICES),
)
"""Every operand of these that holds data must be complex."""

ON_NEGATED = ("select", "clone")
"""What torch applies to a lazily negated tensor before any other operator sees it."""

COMPLEX_LOWERINGS: dict[str, Lowering] = {}


def name_of(node: fx.Node) -> str:
    """The operator without its overload, and without its namespace if that is ATen."""
    return str(node.target).rpartition(".")[0].removeprefix("aten.")


def _lowers(*operators: str) -> Callable[[FunctionT], FunctionT]:
    def declare(function: FunctionT) -> FunctionT:
        COMPLEX_LOWERINGS.update(dict.fromkeys(operators, Lowering(function)))
        return function

    return declare


def _pair(b: OpBuilder, x: AnyOperand, dtype: DType | None = None) -> Pair:
    """By default in the result's precision. A real operand gets an imaginary part of zero, as in eager."""
    parts = x if isinstance(x, Pair) else (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    real, imag = (b.operand(part, dtype or b.dtype) for part in parts)
    if isinstance(x, Value):
        # This folds to zero. Until then it follows from `x`, and so is missing whenever that gradient is.
        imag = b.where(b.full(False, DType.BOOL), real, imag)
    return Pair(real, imag)


@_lowers("complex")
def from_parts(b: OpBuilder, real: Value, imag: Value) -> Pair:
    return Pair(real, imag)


@_lowers("polar")
def from_polar(b: OpBuilder, size: Value, angle: Value) -> Pair:
    return Pair(b.mul(size, b.apply("cos", angle)), b.mul(size, b.apply("sin", angle)))


@_lowers("view_as_complex")
def view_as_complex(b: OpBuilder, x: Value) -> Pair:
    return Pair(b.select(x, x.rank - 1, 0), b.select(x, x.rank - 1, 1))


@_lowers("view_as_real")
def view_as_real(b: OpBuilder, z: Pair) -> Value:
    return b.concat([b.unsqueeze(part, part.rank) for part in z], z.real.rank)


@_lowers("_to_copy")
def convert(b: OpBuilder, x: Pair | Value) -> Pair | Value:
    if b.node.meta["val"].is_complex():
        return _pair(b, x)
    assert isinstance(x, Pair)
    return b.apply("or", *(b.cast(part, DType.BOOL) for part in x)) if b.dtype is DType.BOOL else x.real


@_lowers("scalar_tensor")
def number(b: OpBuilder, value: Number | complex) -> Pair:
    return _pair(b, value)


@_lowers("ones", "ones_like", "new_ones")
def ones(b: OpBuilder) -> Pair:
    return _pair(b, 1)


@_lowers("full", "full_like", "new_full")
def full(b: OpBuilder, *, fill_value: Number | complex) -> Pair:
    return _pair(b, fill_value)


@_lowers("_conj", "_conj_physical")
def conjugate(b: OpBuilder, z: AnyOperand) -> Pair:
    real, imag = _pair(b, z)
    return Pair(real, b.apply("neg", imag))


@_lowers("_neg_view")
def negated(b: OpBuilder, x: Pair | Value) -> Value:
    if isinstance(x, Pair):
        raise Unsupported("it negates a complex tensor lazily")
    return b.apply("neg", x)


@_lowers("where")
def where(b: OpBuilder, condition: Value, x: AnyOperand, y: AnyOperand) -> Pair:
    (p, q), (r, s) = _pair(b, x), _pair(b, y)
    return Pair(b.where(condition, p, r), b.where(condition, q, s))


@_lowers("masked_fill")
def masked_fill(b: OpBuilder, z: Pair, mask: Value, value: AnyOperand) -> Pair:
    return where(b, mask, value, z)


@_lowers("add")
def add(b: OpBuilder, x: AnyOperand, y: AnyOperand, *, alpha: Number | complex) -> Pair:
    (p, q), (r, s) = _pair(b, x), _pair(b, y) if alpha == 1 else multiply(b, y, alpha)
    return Pair(b.add(p, r), b.add(q, s))


@_lowers("sub")
def subtract(b: OpBuilder, x: AnyOperand, y: AnyOperand, *, alpha: Number | complex) -> Pair:
    (p, q), (r, s) = _pair(b, x), _pair(b, y) if alpha == 1 else multiply(b, y, alpha)
    return Pair(b.sub(p, r), b.sub(q, s))


@_lowers("rsub")
def subtract_from(b: OpBuilder, x: AnyOperand, y: AnyOperand, *, alpha: Number | complex) -> Pair:
    return subtract(b, y, x, alpha=alpha)


@_lowers("mul")
def multiply(b: OpBuilder, x: AnyOperand, y: AnyOperand) -> Pair:
    (p, q), (r, s) = _pair(b, x), _pair(b, y)
    return Pair(b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r)))


@_lowers("mm", "bmm", "mv", "dot")
def matrix_product(b: OpBuilder, x: Pair, y: Pair) -> Pair:
    (p, q), (r, s) = x, y
    return Pair(b.sub(product(b, p, r), product(b, q, s)), b.add(product(b, p, s), product(b, q, r)))


@_lowers("addmm", "baddbmm", "addmv")
def add_product(
    b: OpBuilder, bias: Pair, x: Pair, y: Pair, *, beta: Number | complex, alpha: Number | complex
) -> Pair:
    """With `beta=0` the bias is ignored, even where it is NaN."""
    result = matrix_product(b, x, y)
    result = result if alpha == 1 else multiply(b, result, alpha)
    return result if beta == 0 else add(b, result, bias, alpha=beta)


@_lowers("reciprocal")
def reciprocal(b: OpBuilder, z: Pair) -> Pair:
    return divide(b, 1, z)


@_lowers("eq")
def equal(b: OpBuilder, x: AnyOperand, y: AnyOperand) -> Value:
    dtype = promoted(*(z.real if isinstance(z, Pair | complex) else z for z in (x, y)))
    dtype = dtype.widened
    (p, q), (r, s) = _pair(b, x, dtype), _pair(b, y, dtype)
    return b.apply("and", b.equal(p, r), b.equal(q, s))


@_lowers("ne")
def differ(b: OpBuilder, x: AnyOperand, y: AnyOperand) -> Value:
    return b.apply("not", equal(b, x, y))


@_lowers("div")
def divide(b: OpBuilder, x: AnyOperand, y: AnyOperand, *, rounding_mode: str | None = None) -> Pair:
    """Smith's method: dividing through by the divisor's larger part keeps its square from overflowing."""
    if rounding_mode:
        raise Unsupported("it rounds a complex number")
    (p, q), (r, s) = _pair(b, x), _pair(b, y)
    is_flat = b.apply("le", b.apply("abs", s), b.apply("abs", r))
    large, small = b.where(is_flat, r, s), b.where(is_flat, s, r)
    ratio = b.where(b.equal(large, 0), 0, b.div(small, large))
    length = b.where(b.equal(large, 0), 0, b.add(large, b.mul(small, ratio)))
    p_part, q_part = (b.where(b.equal(large, 0), 0, b.mul(each, ratio)) for each in (p, q))
    real = b.where(is_flat, b.add(p, q_part), b.add(p_part, q))
    imag = b.where(is_flat, b.sub(q, p_part), b.sub(q_part, p))
    return Pair(b.div(real, length), b.div(imag, length))


@_lowers("abs")
def magnitude(b: OpBuilder, z: Pair) -> Value:
    return b.apply("hypot", *z)


@_lowers("angle")
def angle(b: OpBuilder, z: Pair) -> Value:
    return b.apply("atan2", z.imag, z.real)


@_lowers("sgn")
def direction(b: OpBuilder, z: Pair) -> Pair:
    size = magnitude(b, z)
    real, imag = (b.where(b.equal(size, 0), 0, b.div(part, size)) for part in z)
    return Pair(real, imag)


@_lowers("exp")
def exponential(b: OpBuilder, z: Pair) -> Pair:
    """A real number's stays real, even where it overflows."""
    real, imag = from_polar(b, b.apply("exp", z.real), z.imag)
    return Pair(real, b.where(b.equal(z.imag, 0), z.imag, imag))
