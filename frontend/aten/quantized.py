"""Products of 8-bit operands."""

from collections.abc import Sequence

from stepwell.dialects.core.index import Index, ceil_div
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import BlockMatmul, ByteMatmul
from stepwell.dialects.graph.widening import product_of_halves
from stepwell.frontend.aten.builder import OpBuilder, Unsupported
from stepwell.frontend.aten.linear import product
from stepwell.frontend.aten.table import lowers

SCALED_BLOCK = 128
"""The rows, columns and steps along K that may share a scale."""
_BY_TENSOR_OR_ROW = {0, 1}
"""The values of `torch.nn.functional.ScalingType.TensorWise` and `RowWise`."""


def _operands(b: OpBuilder, left: Value, right: Value) -> tuple[Value, Value]:
    if left.dtype.bytes != 1 or right.dtype.bytes != 1:
        raise Unsupported("its operands have more than 8 bits")
    return left, b.broadcast(right, (left.shape[1], right.shape[1]))


@lowers("_int_mm")
def integer_product(b: OpBuilder, left: Value, right: Value) -> Value:
    left, right = _operands(b, left, right)
    if left.shape[1] == 0:
        return b.full(0, b.dtype)
    return (
        b.emit(ByteMatmul(left, right))
        if left.dtype is right.dtype is DType.I8
        else product_of_halves(b, left, right)
    )


@lowers("_weight_int8pack_mm")
def product_with_int8_weights(b: OpBuilder, x: Value, weight: Value, scales: Value) -> Value:
    return b.mul(product(b, x, b.swap(b.cast(weight, x.dtype))), b.widen(scales))


@lowers("_scaled_mm")
def scaled_product(
    b: OpBuilder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    bias: Value | None,
    *,
    scale_result: Value | None = None,
    use_fast_accum: bool = False,
) -> Value:
    """Each operand has one scale, or one for each row of the result, or one for each block."""
    if scale_result or {left_scale.dtype, right_scale.dtype} != {DType.F32}:
        raise Unsupported("it scales its result, or has scales that are not float32")
    (m, n), (left, right) = b.shape, _operands(b, left, right)
    if left_scale.tensor.numel == right_scale.tensor.numel == 1:
        left_scale, right_scale = b.reshape(left_scale, (1, 1)), b.reshape(right_scale, (1, 1))
    if left_scale.rank != 2 or right_scale.rank != 2:
        raise Unsupported("its scales are not matrices")
    rows, columns = _for_each(b, left_scale, 0, m), _for_each(b, right_scale, 1, n)
    # The tensor cores add float8 with few digits, which a result in float32 would show.
    if left.dtype is not right.dtype or not (use_fast_accum or b.dtype.is_narrow) or left.shape[1] == 0:
        left, right = b.cast(left, DType.BF16), b.cast(right, DType.BF16)
    if rows.shape[1] == 1:
        is_widened = left.dtype is DType.BF16
        sums = product(b, left, right) if is_widened else b.emit(ByteMatmul(left, right, not use_fast_accum))
        result = b.mul(b.mul(sums, rows), columns)
    else:
        scales = b.mul(b.unsqueeze(b.swap(rows), 2), b.unsqueeze(columns, 1))
        scales = b.broadcast(scales, (ceil_div(left.shape[1], SCALED_BLOCK), m, n))
        result = b.emit(BlockMatmul(left, right, SCALED_BLOCK, DType.F32, scales))
    return b.add(result, b.cast(bias, DType.F32)) if bias else result


def _for_each(b: OpBuilder, scales: Value, dim: int, size: Index) -> Value:
    """The scales of blocks of rows or columns, repeated for each of those."""
    if scales.shape[dim] in (1, size):
        return scales
    before, after = scales.shape[: dim + 1], scales.shape[dim + 1 :]
    repeated = b.broadcast(b.unsqueeze(scales, dim + 1), (*before, SCALED_BLOCK, *after))
    return b.slice(b.reshape(repeated, (*before[:-1], before[-1] * SCALED_BLOCK, *after)), dim, 0, size)


@lowers("_scaled_mm_v2")
def scaled_product_by_recipe(
    b: OpBuilder,
    left: Value,
    right: Value,
    *,
    scale_a: Sequence[Value],
    scale_b: Sequence[Value],
    recipe_a: Sequence[int],
    recipe_b: Sequence[int],
    bias: Value | None,
    contraction_dim: Sequence[int],
    use_fast_accum: bool,
) -> Value:
    if scale_a[1:] or scale_b[1:] or contraction_dim or not {*recipe_a, *recipe_b} <= _BY_TENSOR_OR_ROW:
        raise Unsupported("its scales are neither by tensor nor by row")
    rows, columns = (b.along(scales[0], 0, 2) for scales in (scale_a, scale_b))
    return scaled_product(b, left, right, rows, b.swap(columns), bias, use_fast_accum=use_fast_accum)
