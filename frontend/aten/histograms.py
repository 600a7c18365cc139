"""Counting elements into bins."""

import math
from typing import Any

import torch
from torch import Tensor

from stepwell.dialects.core.index import Index, highest, minimum
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported
from stepwell.frontend.aten.indexing import Selection
from stepwell.frontend.aten.table import lowers
from stepwell.internals.operators import Decompositions

_MOST_COPIES, _ELEMENTS_FOR_A_COUNT = 256, 16
"""Threads that add to one count wait for each other, so a GPU counts a long input into several copies."""
_FEW_PAIRS = 1 << 18
"""Comparing each element with each bin takes one launch, and a scatter up to three."""


def _counted(b: OpBuilder, bins: Value, size: Index, weights: Operand, dtype: DType) -> Value:
    """The sum of the weights in each of `size` bins."""
    (length,) = bins.shape
    copies = 1 if b.on_cpu else minimum(length // (_ELEMENTS_FOR_A_COUNT * (size + 1)) + 1, _MOST_COPIES)
    places = Selection(b, (length,), [b.apply("rem", b.iota(length), copies), bins], [None, None])
    counts = places.write(b.full(0, dtype, (copies, size)), weights, Combiner.ADD)
    return b.reshape(b.sum(counts, [0]), (size,))


def _plain_bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """torch 2.11 traces the result with the dtype of `x`, which is right only for int64 without weights."""
    is_valid = x.dim() == 1 and not x.is_floating_point() and x.dtype is not torch.bool
    if not is_valid or (x.dtype is torch.int64 if weights is None else weights.shape != x.shape):
        return NotImplemented
    counts = torch.bincount(x.long(), minlength=minlength)
    if weights is None:
        return counts
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return torch.zeros_like(counts, dtype=dtype).index_add(0, x.long(), weights.to(dtype))


def histogram_decompositions() -> Decompositions:
    return {torch.ops.aten.bincount.default: _plain_bincount}


@lowers("bincount")
def bincount(b: OpBuilder, x: Value, weights: Value | None, minlength: Index) -> Value:
    if x.rank != 1 or x.dtype is not DType.I64 or weights or x.shape == (0,):
        raise Unsupported("its input is empty, or is no vector of integers that matches the weights")
    (size,) = b.shape
    needed = b.add(b.apply("max", b.reduce(Combiner.MAX, x, [0]), -1), 1)
    b.read_size(b.reshape(b.apply("max", needed, minlength), ()), size)
    return _counted(b, x, size, 1, b.dtype)


@lowers("histc")
def histc(b: OpBuilder, x: Value, bins: Index, least: Number, most: Number) -> Value:
    """Elements outside the range, and NaNs, count for nothing."""
    if not (isinstance(least, int | float) and isinstance(most, int | float)):
        raise Unsupported("its range is symbolic")
    if x.dtype.is_narrow or least > most or not math.isfinite(most - least):
        raise Unsupported("it takes 16-bit floats, or its range is not valid")
    if x.tensor.numel == 0:
        return b.full(0, b.dtype)
    x = b.reshape(x if x.dtype.is_float else b.cast(x, DType.I64), (x.tensor.numel,))
    low, high = _range_of(b, x) if least == most else (b.operand(least, x.dtype), b.operand(most, x.dtype))
    is_inside = b.apply("and", b.apply("le", low, x), b.apply("le", x, high))
    place = b.cast(b.where(is_inside, b.div(b.mul(b.sub(x, low), bins), b.sub(high, low)), 0), DType.I64)
    place = b.apply("max", b.apply("min", place, bins - 1), 0)
    if b.on_cpu or highest(x.shape[0] * bins) > _FEW_PAIRS:
        return _counted(b, place, bins, b.cast(is_inside, DType.I64), DType.I64)
    is_own = b.apply("and", is_inside, b.equal(place, b.iota(bins, 1)))
    return b.sum(b.cast(is_own, DType.I32), 1, keepdim=False)


def _range_of(b: OpBuilder, x: Value) -> tuple[Value, Value]:
    """That of the elements, or if they are all equal, from one less to one more."""
    low, high = (b.reduce(combiner, x, [0]) for combiner in (Combiner.MIN, Combiner.MAX))
    if x.dtype.is_float:
        is_finite = b.apply("and", b.less(-math.inf, low), b.less(high, math.inf))
        b.check(is_finite, Fault.ASSERTION)
    margin = b.cast(b.equal(low, high), x.dtype)
    return b.sub(low, margin), b.add(high, margin)
