"""Sorting and searching, composed of scans, gathers and scatters."""

import math

from stepwell.dialects.core.index import Index, ceil_div, highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.scalar.ops import Bitcast
from stepwell.frontend.aten.builder import OpBuilder, Operand, dim_of, promoted
from stepwell.frontend.aten.indexing import by_element, by_slice
from stepwell.frontend.aten.table import lowers

_DIGIT_BITS = 4
_SHORT_ROW = 1024
"""Up to this length, comparing all pairs in one kernel is less work than the passes of a radix sort."""
_FEW = 64
"""Up to this many of the best are picked one by one, at a pass over the row each."""
_PAIRS_IN_A_PICK = 8
"""For each element, such a pass costs as much as comparing it with this many others."""
_WORTH_GROUPING, _SMALLEST_GROUP = range(3, _SHORT_ROW + 1), 4
"""For a top-k of a long row with k up to this, the best groups of neighbours are picked first."""


def sort_keys(b: OpBuilder, x: Value, descending: bool) -> Value:
    """Signed integers in the wanted order. All NaNs are equal and largest, and the two zeros are equal."""
    if x.dtype.is_float:
        x = b.widen(x)
        dtype = DType.I64 if x.dtype is DType.F64 else DType.I32
        size = b.emit(Bitcast(b.apply("abs", x), dtype))
        x = b.where(
            b.is_nan(x), Combiner.MIN.identity(dtype), b.where(b.less(x, 0), b.apply("neg", size), size)
        )
    elif not x.dtype.is_signed:
        x = b.cast(x, DType.I16)
    return b.apply("not", x) if descending else x


def _at_ranks(b: OpBuilder, x: Value, ranks: Value) -> Value:
    """Each element of `x` at its rank in its row."""
    blank = b.full(0, x.dtype, ranks.shape)
    return by_element(b, blank, -1, ranks).write(blank, x)


def _digit_ranks(b: OpBuilder, digits: Value) -> Value:
    """A stable counting sort: an element follows all smaller digits, and its equals to the left."""
    last, length = digits.rank - 1, digits.shape[-1]
    digits = b.unsqueeze(digits, last)
    seen = b.emit(
        Scan(Combiner.ADD, b.cast(b.equal(digits, b.iota(1 << _DIGIT_BITS, 1)), DType.I64), last + 1)
    )
    totals = b.slice(seen, last + 1, length - 1, 1)
    ranks = b.add(seen, b.sub(b.sub(b.emit(Scan(Combiner.ADD, totals, last)), totals), 1))
    return b.select(by_element(b, ranks, last, digits).read(ranks), last, 0)


def _ascending_order(b: OpBuilder, keys: Value) -> Value:
    """The stable permutation that sorts each row."""
    length, last = keys.shape[-1], keys.rank - 1
    order = b.iota(length)
    if highest(length) <= _SHORT_ROW:
        own, other = b.unsqueeze(keys, last + 1), b.unsqueeze(keys, last)
        ahead = b.where(b.less(order, b.iota(length, 1)), b.apply("le", other, own), b.less(other, own))
        return _at_ranks(b, order, b.reshape(b.sum(b.cast(ahead, DType.I64), [last + 1]), keys.shape))
    width = 8 * keys.dtype.bytes
    keys = b.apply("xor", keys, 1 << (width - 1))
    for shift in range(0, width, _DIGIT_BITS):
        digits = b.apply("and", b.apply("shr", keys, shift), (1 << _DIGIT_BITS) - 1)
        ranks = _digit_ranks(b, b.cast(digits, DType.I64))
        keys, order = _at_ranks(b, keys, ranks), _at_ranks(b, order, ranks)
    return order


def _first_by_groups(b: OpBuilder, keys: Value, count: int, group: int) -> Value:
    """The best `count` elements all lie in the `count` groups of neighbours with the best leaders."""
    *rows, length = keys.shape
    last, groups = len(rows), ceil_div(length, group)
    padded = b.pad(keys, last, 0, groups * group, fill=Combiner.MIN.identity(keys.dtype))
    grouped = b.reshape(padded, (*rows, groups, group))
    least = b.reshape(b.reduce(Combiner.MIN, grouped, [last + 1]), (*rows, groups))
    chosen = first_in_order(b, least, count)
    # Back in the row's order, so that equal elements keep theirs, and the padding loses every tie.
    chosen = by_element(b, chosen, last, _ascending_order(b, chosen)).read(chosen)
    candidates = b.add(b.mul(b.unsqueeze(chosen, last + 1), group), b.iota(group))
    candidates = b.reshape(candidates, (*rows, count * group))
    best = first_in_order(b, by_element(b, padded, last, candidates).read(padded), count)
    return by_element(b, candidates, last, best).read(candidates)


def first_in_order(b: OpBuilder, keys: Value, count: Index) -> Value:
    """The start of `_ascending_order`."""
    last, length = keys.rank - 1, keys.shape[-1]
    if isinstance(length, int) and isinstance(count, int) and count in _WORTH_GROUPING:
        group = math.isqrt(length // count)  # It makes the two shorter searches equally long.
        if length > _SHORT_ROW and group >= _SMALLEST_GROUP:
            return _first_by_groups(b, keys, count, group)
    most = min(_FEW, highest(length) // _PAIRS_IN_A_PICK)
    if not isinstance(count, int) or count > most or keys.dtype is DType.I64:
        return b.slice(_ascending_order(b, keys), last, 0, count)
    # With its position in the low bits every key is distinct, and the next is the least above the last.
    tagged = b.apply("or", b.apply("shl", b.cast(keys, DType.I64), 32), b.iota(length))
    best = [b.reduce(Combiner.MIN, tagged, [last])]
    while len(best) < count:
        remaining = b.where(b.less(best[-1], tagged), tagged, Combiner.MIN.identity(DType.I64))
        best.append(b.reduce(Combiner.MIN, remaining, [last]))
    return b.apply("and", b.concat(best, last), (1 << 32) - 1)


def _ordered(
    b: OpBuilder, x: Value, dim: int, descending: bool, start: Index, count: Index
) -> tuple[Value, Value]:
    """Part of each sorted row, and where its elements came from."""
    if not x.rank or 0 in b.shape:
        return x if not x.rank else b.full(0, x.dtype), b.full(0, DType.I64)
    dim, last = dim_of(x, dim), x.rank - 1
    order = first_in_order(b, sort_keys(b, b.move_dim(x, dim, last), descending), start + count)
    order = b.move_dim(b.slice(order, last, start, count), last, dim)
    return b.reshape(by_element(b, x, dim, order).read(x), b.shape), b.reshape(order, b.shape)


def _length(x: Value, dim: int) -> Index:
    return x.shape[dim] if x.rank else 1


@lowers("sort")
def sort(b: OpBuilder, x: Value, *, dim: int, descending: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, descending, 0, _length(x, dim))


@lowers("topk")
def topk(b: OpBuilder, x: Value, count: Index, dim: int, largest: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, largest, 0, count)


@lowers("kthvalue")
def kthvalue(b: OpBuilder, x: Value, k: Index, dim: int) -> tuple[Value, Value]:
    return _ordered(b, x, dim, False, k - 1, 1)


@lowers("median")
def median(b: OpBuilder, x: Value, *, dim: int | None = None) -> Value | tuple[Value, Value]:
    """The lower of the two middle elements, or a row's first NaN."""
    if x.tensor.numel == 0:
        return b.full(math.nan, DType.F32)
    rows = (
        b.reshape(x, (x.tensor.numel,))
        if dim is None or not x.rank
        else b.move_dim(x, dim_of(x, dim), x.rank - 1)
    )
    length, last = rows.shape[-1], rows.rank - 1
    middle = b.slice(_ascending_order(b, sort_keys(b, rows, False)), last, (length - 1) // 2, 1)
    first_nan = b.reduce(Combiner.MIN, b.where(b.is_nan(b.widen(rows)), b.iota(length), length), [last])
    position = b.where(b.less(first_nan, length), first_nan, middle)
    value = b.reshape(by_element(b, rows, last, position).read(rows), b.shape)
    return value if dim is None else (value, b.reshape(position, b.shape))


def _bisect(b: OpBuilder, rows: Value, x: Value, right: bool) -> Value:
    """Where each of `x` belongs in its sorted row. Each step settles one bit of the answer."""
    length = rows.shape[-1]
    found = b.full(0, DType.I64, x.shape)
    spared = b.pad(rows, rows.rank - 1, 1, length + 1) if length != 0 else rows
    for bit in reversed(range(highest(length).bit_length())):
        tried = b.apply("min", b.add(found, 1 << bit), length)
        element = (
            by_slice(b, spared, 0, tried) if rows.rank == 1 else by_element(b, spared, -1, tried)
        ).read(spared)
        found = b.where(b.apply("lt" if right else "le", x, element), found, tried)
    return found


@lowers("searchsorted")
def searchsorted(
    b: OpBuilder,
    rows: Value,
    x: Operand,
    *,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if sorter and rows.tensor.numel != 0:
        rows = by_element(b, rows, -1, sorter).read(rows)
    dtype = promoted(rows, x)
    return _bisect(b, b.rounded(rows, dtype), b.rounded(x, dtype), right or side == "right")


@lowers("bucketize")
def bucketize(b: OpBuilder, x: Operand, boundaries: Value, *, right: bool) -> Value:
    return searchsorted(b, boundaries, x, right=right)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(b: OpBuilder, repeats: Value) -> Value:
    repeats = b.cast(repeats, DType.I64)
    b.read_size(b.sum(b.apply("max", repeats, 0), [0]), b.shape[0])
    b.check(b.apply("le", 0, repeats), Fault.ASSERTION)
    return _bisect(b, b.emit(Scan(Combiner.ADD, repeats, 0)), b.iota(b.shape[0]), right=True)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: OpBuilder,
    table: Value,
    indices: Value,
    offsets: Value,
    *,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int,
) -> tuple[Value]:
    """Padding, and whatever follows the last bag, goes to a spare bag."""
    bags, width = b.shape
    owners = b.sub(_bisect(b, b.cast(offsets, DType.I64), b.iota(indices.shape[0]), right=True), 1)
    owners = b.where(b.equal(indices, padding_idx), bags, owners)
    rows = b.widen(by_slice(b, table, 0, indices).read(table))
    if per_sample_weights:
        rows = b.mul(rows, b.unsqueeze(b.widen(per_sample_weights), 1))
    zeros = b.full(0, rows.dtype, (bags + 1, width))
    pooled = by_slice(b, zeros, 0, owners).reduce(
        zeros, rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return (b.slice(pooled, 0, 0, bags),)
