"""Tensors that are made from numbers, and numbers that are read from tensors."""

import torch

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported
from stepwell.frontend.aten.table import lowers
from stepwell.frontend.values.memory import example_of
from stepwell.internals.symbols import expression_of


@lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@lowers("empty", "empty_like", "new_empty", "empty_permuted")
def zeros(b: OpBuilder) -> Value:
    return b.full(0, b.dtype)


@lowers("empty_strided", "new_empty_strided")
def empty_strided(b: OpBuilder) -> Value:
    if any(stride == 0 and size != 1 for size, stride in zip(b.shape, b.type.strides or (), strict=True)):
        raise Unsupported("its elements overlap")
    return zeros(b)


@lowers("ones", "ones_like", "new_ones")
def ones(b: OpBuilder) -> Value:
    return b.full(1, b.dtype)


@lowers("full", "full_like", "new_full")
def full(b: OpBuilder, *, fill_value: Number) -> Value:
    return b.operand(fill_value, b.dtype)


@lowers("fill")
def fill(b: OpBuilder, *, value: Operand) -> Value:
    return b.operand(value, b.dtype)


@lowers("scalar_tensor")
def scalar_tensor(b: OpBuilder, value: Number) -> Value:
    return b.operand(value, b.dtype)


@lowers("arange", "prims:iota")
def arange(b: OpBuilder, *, start: Number = 0, step: Number = 1) -> Value:
    """Whole steps are exact as integers, which spares a GPU the float64 that fractions need."""
    is_whole = all(isinstance(n, int) or (isinstance(n, float) and n.is_integer()) for n in (start, step))
    counted = b.cast(b.iota(b.shape[0]), DType.F64 if b.dtype.is_float and not is_whole else DType.I64)
    counted = b.scaled(counted, step)
    return counted if start == 0 else b.add(counted, start)


@lowers("_local_scalar_dense")
def item(b: OpBuilder, x: Value) -> None:
    """An int may become a size, so the host waits for it. A float can stay where it is."""
    number = example_of(b.node)
    if isinstance(number, torch.SymFloat):
        b.state.floats[expression_of(number)] = b.cast(b.reshape(x, ()), DType.F64)
    elif isinstance(number, torch.SymInt):
        b.read_size(x, b.memory.sizes.index(number))
    elif b.unread_sizes:  # a bool is traced as `symbol == 1`
        b.read_size(x, b.unread_sizes[0])
